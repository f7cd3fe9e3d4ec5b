"""Pruning and forking threads."""

import uuid
from collections.abc import Sequence

from langgraph.checkpoint.base import WRITES_IDX_MAP, CheckpointTuple

from kit.errors import KitError
from kit.private.langgraph.checkpoints import NULL_TASK_ID, has_next_step
from kit.runtime.checkpoints.database import Database
from kit.runtime.checkpoints.extract import Extract, address
from kit.runtime.checkpoints.index import WRITER, Index, Writer
from kit.runtime.checkpoints.ownership import GraphIdentity
from kit.runtime.records import ANSWERED

_RECORDS_OF_A_STEP = ("step:", ANSWERED, "key:", "number:", "numbered:", "intent:")


def prune(saver: Database, thread_ids: Sequence[str], strategy: str, keep: int = 1) -> list[str]:
    """Keep each thread's last `keep` checkpoints, or delete it. Running threads are left alone; returns the others."""
    if isinstance(thread_ids, str) or strategy not in ("keep_latest", "delete"):
        raise KitError("Pruning takes a list of thread ids, and the strategy 'keep_latest' or 'delete'.")
    if not isinstance(keep, int) or keep < 1 or (strategy == "delete" and keep != 1):
        raise KitError(f"Pruning keeps one checkpoint or more, or deletes the thread; it cannot keep {keep!r} here.")
    pruned = [str(thread_id) for thread_id in thread_ids if _prune_one(saver, str(thread_id), strategy, keep)]
    saver.reclaim_space()
    return pruned


def _prune_one(saver: Database, thread_id: str, strategy: str, keep: int) -> bool:
    # A run that starts after this check waits for the transaction at its first write.
    writer = Index(saver).writer(thread_id, uuid.uuid4().hex)
    if saver.presence.is_running(thread_id):
        return False
    with saver.transaction(flush=False):
        saver.execute("UPDATE kit_threads SET stamp = stamp WHERE thread_id = ?", thread_id)
        if not Index(saver).is_current(writer):
            return False
        if strategy == "delete":
            saver.delete_thread(thread_id)
        elif latest := list(saver.list(address(thread_id), limit=keep)):
            _keep_only(saver, latest, writer)
    return True


def _keep_only(saver: Database, latest: list[CheckpointTuple], writer: Writer) -> None:
    thread_id = writer.thread_id
    # The subgraphs of an earlier step have ended, and start afresh if the thread goes back to it.
    places = {place for age, saved in enumerate(latest) for place in _needed(saver, saved, afresh=age > 0)[0]}
    kept = _read(saver, thread_id, places, with_writes=True)
    for table in (*saver.checkpoint_tables, "kit_steps"):
        saver.execute(f"DELETE FROM {table} WHERE thread_id = ?", thread_id)
    kept.write_to(saver, thread_id, **{WRITER: writer})
    # The state is the same, so a run that has just read it may still write.
    saver.execute("UPDATE kit_threads SET stamp = COALESCE(?, stamp) WHERE thread_id = ?", writer.stamp, thread_id)
    if len(latest) == 1 and not has_next_step(latest[0].checkpoint):
        for kind in _RECORDS_OF_A_STEP:
            saver.execute("DELETE FROM kit_records WHERE thread_id = ? AND key LIKE ?", thread_id, f"{kind}%")


def fork(saver: Database, source: CheckpointTuple, thread_id: str) -> None:
    original, index = source.config["configurable"]["thread_id"], Index(saver)
    with saver.transaction():
        if saver.get_tuple(address(thread_id)):
            raise KitError(f"Thread {thread_id!r} already exists. Choose another name for the fork.")
        writer = Writer(thread_id, uuid.uuid4().hex, None, index.writer(original, "").program, index.graph_of(original))
        places, is_head = _needed(saver, source)
        kept = _read(saver, original, places, with_writes=is_head)
        kept.write_to(saver, thread_id, forked_from=f"{original}@{source.checkpoint['id']}", **{WRITER: writer})
        # What the step under way has done stays done. A step that runs again needs only the long tool outputs.
        copy = """INSERT INTO kit_records SELECT ?, key, type, value FROM kit_records
            WHERE thread_id = ? AND key LIKE ? ON CONFLICT DO NOTHING"""
        saver.execute(copy, thread_id, original, "%" if is_head else "output:%")


def extract(saver: Database, source: CheckpointTuple, *, afresh: bool = False) -> Extract:
    """The thread as it stood at `source`, subgraphs included.

    At the thread's head, the step under way is kept as it is, unless `afresh`. Anywhere else it will run again.
    """
    with saver.transaction(write=False):
        places, is_head = _needed(saver, source, afresh=afresh)
        return _read(saver, source.config["configurable"]["thread_id"], places, with_writes=is_head)


def _needed(saver: Database, source: CheckpointTuple, *, afresh: bool = False) -> tuple[set[tuple[str, str]], bool]:
    """The namespaces and ids of the checkpoints to go on from, and whether their step is the one under way."""
    place = source.config["configurable"]
    chain = {**source.metadata.get("parents", {}), place["checkpoint_ns"]: place["checkpoint_id"]}
    latest = "SELECT checkpoint_ns, MAX(checkpoint_id) FROM checkpoints WHERE thread_id = ? {} GROUP BY checkpoint_ns"
    heads = {} if afresh else dict(saver.query(latest.format(""), place["thread_id"]))
    if not (is_head := chain.items() <= heads.items()):
        heads = dict(saver.query(latest.format("AND checkpoint_id <= ?"), place["thread_id"], place["checkpoint_id"]))
    # A namespace with no task id in it belongs to a subgraph that remembers between calls.
    needed = {(name, id) for name, id in (heads | chain).items() if name in chain or ":" not in name or id > chain[""]}
    return needed, is_head


def _read(saver: Database, thread_id: str, places: set[tuple[str, str]], *, with_writes: bool) -> Extract:
    """`with_writes` keeps the pauses, and the output of nodes that finished beside them."""
    found = [saved for place in sorted(places) if (saved := saver.get_tuple(address(thread_id, *place)))]
    graph = GraphIdentity.read(Index(saver).graph_of(thread_id))
    found = found if with_writes else [saved._replace(pending_writes=[]) for saved in found]
    kept = Extract.of(saver, found, graph.message_keys if graph else ())
    paths = f"""SELECT task_id, MAX(task_path) FROM {saver.writes_table}
        WHERE thread_id = ? AND checkpoint_ns = ? AND checkpoint_id = ? GROUP BY task_id"""
    for place in places:
        kept.task_paths.update(saver.query(paths, thread_id, *place))
    return kept


def withdraw_edits(saver: Database, head: CheckpointTuple, keys: set[str]) -> None:
    """Drop earlier edits of these keys: LangGraph would apply them beside the new ones, and fail on two values."""
    edits = [(key, value) for task_id, key, value in head.pending_writes or () if task_id == NULL_TASK_ID]
    if not any(key in keys for key, _ in edits):
        return
    thread_id = head.config["configurable"]["thread_id"]
    delete = f"DELETE FROM {saver.writes_table} WHERE thread_id = ? AND checkpoint_id = ? AND task_id = ? AND idx >= 0"
    kept = [(key, value) for key, value in edits if key not in keys and key not in WRITES_IDX_MAP]
    with saver.transaction():
        saver.execute(delete, thread_id, head.checkpoint["id"], NULL_TASK_ID)
        saver.put_writes(head.config, kept, NULL_TASK_ID)
