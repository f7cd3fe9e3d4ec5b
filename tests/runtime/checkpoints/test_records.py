from concurrent.futures import ThreadPoolExecutor

import kit


def test_one_claim_wins_and_swaps_lose_no_update(saver, location):
    def work(number):
        with kit.checkpointer(location) as own:
            won = own.records.claim("t", "total", 0) is None
            for _ in range(5):
                while not own.records.swap("t", "total", seen := own.records.get("t", "total"), seen + 1):
                    pass
            return won

    with ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(work, range(4))) == 1
    assert saver.records.items("t") == [("total", 20)]


def test_swap_compares_by_value_and_records_belong_to_their_thread(saver):
    records = saver.records
    records.claim("t", "key", {"a": 1, "b": float("nan")})
    records.claim("other", "key", {"a": 1, "b": 2})
    assert records.swap("t", "key", records.get("t", "key"), "new")
    assert records.swap("other", "key", {"b": 2, "a": 1}, "kept")
    assert not records.swap("t", "key", "old", "newer")
    assert not records.swap("t", "absent", None, "new")
    saver.delete_thread("t")
    assert (records.get("t", "key"), records.claim("other", "key", "late")) == (None, "kept")
