import contextlib
import sqlite3
import stat
from pathlib import Path

import pytest
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.types import Command

import kit
from kit.runtime.checkpoints import StorageError
from tests.runtime.checkpoints.shapes import ask, chain, on, python, talker, texts


def test_the_file_appears_at_first_use_and_is_private(tmp_path):
    graph = chain(kit.checkpointer("new/threads.db"), ask)
    assert not Path("new").exists()
    graph.invoke({"left": 1}, on())
    modes = {file.name: stat.S_IMODE(file.stat().st_mode) for file in Path("new").iterdir()}
    assert modes == {f"threads.db{ending}": 0o600 for ending in ("", "-wal", "-shm", "-runs")}


def test_threads_pass_between_the_stock_saver_and_the_kits():
    with SqliteSaver.from_conn_string("t.db") as stock:
        chain(stock, ask).invoke({"messages": ["stock"]}, on())
    with kit.checkpointer("t.db") as saver:
        assert [(thread.id, thread.status) for thread in saver.index.summaries()] == [("t", "waiting")]
        chain(saver, ask).invoke(Command(resume="kit"), on())
        chain(saver, ask).invoke({"left": 1}, on())
        saver.prune(["t"])
    with SqliteSaver.from_conn_string("t.db") as stock:
        assert texts(chain(stock, ask).invoke(Command(resume="stock"), on())) == ["stock", "kit", "stock"]
        chain(stock, ask).invoke({"left": 1}, on("late"))
    assert [(thread.id, thread.status) for thread in saver.index.summaries()] == [("late", "waiting"), ("t", "done")]


def test_a_newer_format_is_refused_by_name(saver, location):
    saver.execute("UPDATE kit_format SET version = 2")
    with pytest.raises(StorageError, match=r"thread format 2.*Upgrade"):
        kit.checkpointer(location).get_tuple(on())


@pytest.mark.parametrize("location", ["", ":memory:", "mysql://user:secret@127.0.0.1/db", "postgresql://u:secret@[/x"])
def test_a_location_that_cannot_work_is_refused_without_its_password(location):
    with pytest.raises(kit.KitError, match="postgresql://") as refusal:
        kit.checkpointer(location)
    assert "secret" not in str(refusal.value)


@pytest.mark.parametrize("path", [".", "file/threads.db"])
def test_a_path_that_cannot_hold_a_database_is_explained(path):
    Path("file").touch()
    with pytest.raises(StorageError, match="Cannot"):
        kit.checkpointer(path).get_tuple(on())


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"question,answer\n" * 99,
        lambda data: data[: len(data) // 2],
        lambda d: d[:8192].ljust(len(d), b"?"),
    ],
    ids=["another file", "cut short", "overwritten"],
)
def test_a_corrupt_file_is_named_and_left_as_it_is(damage):
    with kit.checkpointer("t.db") as saver:
        talker(saver).invoke({"left": 20}, on())
    Path("t.db").write_bytes(damaged := damage(Path("t.db").read_bytes()))
    with kit.checkpointer("t.db") as saver, pytest.raises(StorageError, match=r"t\.db.*corrupt"):
        talker(saver).invoke({"left": 1}, on())
    assert Path("t.db").read_bytes() == damaged


@pytest.mark.parametrize("durability", [None, "async"])
def test_a_full_database_loses_nothing(durability):
    graph = talker(saver := kit.checkpointer("t.db"))
    saver.query("PRAGMA max_page_count = 40")
    with pytest.raises(StorageError, match="disk is full"):
        graph.invoke({"left": 60}, on(), durability=durability)
    saver.query("PRAGMA max_page_count = 100000")
    assert [int(text.split()[0]) for text in texts(graph.invoke(None, on()))] == list(range(60, 0, -1))


def test_writes_that_the_system_refuses_lose_nothing_and_the_process_exits_cleanly():
    code = """
        import asyncio, resource
        graph = talker(kit.checkpointer("t.db"))
        asyncio.run(graph.ainvoke({"left": 1}, on("async")))
        resource.setrlimit(resource.RLIMIT_FSIZE, (600_000, resource.RLIM_INFINITY))
        try:
            graph.invoke({"left": 60}, on())
        except kit.KitError as error:
            print(error)
    """
    assert "disk is full" in python(code)
    assert len(talker(kit.checkpointer("t.db")).invoke(None, on())["messages"]) == 60
    with contextlib.closing(sqlite3.connect("t.db")) as connection:
        assert connection.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


def test_eight_processes_share_a_new_database_and_lose_no_update(location):
    code = """
        import multiprocessing, random, time
        from langgraph.types import Command
        from kit.runtime.checkpoints import ThreadConflict

        saver = kit.checkpointer(sys.argv[1])
        graph = chain(saver, ("work", lambda state: {"count": 1, "messages": [("ai", "done")]}))
        forks = multiprocessing.get_context("fork")
        together = forks.Barrier(8, timeout=120)

        def approved(state):
            interrupt("Go?")
            with open("effects", "a") as file:
                file.write("x")

        def work(number):
            together.wait()
            for _ in range(5):
                graph.invoke({"left": 1}, on(number))
                while True:
                    try:
                        graph.invoke({"left": 1}, on("shared"))
                        break
                    except ThreadConflict:
                        time.sleep(random.uniform(0, 0.2))
            if together.wait() == 0:
                chain(saver, approved).invoke({"left": 1}, on("pause"))
            together.wait()
            try:
                chain(saver, approved).invoke(Command(resume=True), on("pause"))
            except ThreadConflict:
                pass

        workers = [forks.Process(target=work, args=(number,)) for number in range(8)]
        [worker.start() for worker in workers]
        [worker.join() for worker in workers]
        states = [graph.get_state(on(name)).values for name in (*range(8), "shared")]
        print([state["count"] for state in states], len(states[-1]["messages"]), Path("effects").read_text())
    """
    assert python(code, location) == f"{[5] * 8 + [40]} 40 x"


def test_a_lost_postgres_connection_is_replaced(postgres):
    graph = chain(kit.checkpointer(postgres), ask)
    graph.invoke({"left": 1}, on())
    own = "application_name = current_setting('application_name') AND pid <> pg_backend_pid()"
    assert kit.checkpointer(postgres).query(f"SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE {own}")
    assert texts(graph.invoke(Command(resume="back"), on())) == ["back"]


def test_a_refused_postgres_login_is_explained_without_the_password(postgres):
    with pytest.raises(StorageError, match="Check the server and the URL") as refusal:
        kit.checkpointer(f"{postgres}&user=nobody&password=hunter2").get_tuple(on())
    assert "hunter2" not in str(refusal.value)
