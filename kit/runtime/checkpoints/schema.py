"""The tables that the kit adds to LangGraph's."""

from kit.runtime.checkpoints.database import Database
from kit.runtime.checkpoints.errors import StorageError
from kit.runtime.checkpoints.records import Records
from kit.runtime.records import ANSWERED

FORMAT = 1
_FIRST_TABLES = (
    "CREATE TABLE kit_format (version INTEGER NOT NULL)",
    f"INSERT INTO kit_format VALUES ({FORMAT})",
    """CREATE TABLE kit_threads (thread_id TEXT PRIMARY KEY, writer TEXT NOT NULL, stamp TEXT NOT NULL,
        head TEXT, unfinished INTEGER, program TEXT)""",
    """CREATE TABLE kit_records (thread_id TEXT NOT NULL, key TEXT NOT NULL, type TEXT NOT NULL, value {blob} NOT NULL,
        PRIMARY KEY (thread_id, key))""",
    "INSERT INTO kit_threads (thread_id, writer, stamp) SELECT DISTINCT thread_id, '', '' FROM checkpoints",
)
# Release 0.1 lacks these and can ignore them, so they need no new format.
_ADDITIONS = (
    "ALTER TABLE kit_threads ADD COLUMN graph TEXT",
    """CREATE TABLE kit_steps (thread_id TEXT NOT NULL, checkpoint_id TEXT NOT NULL, summary TEXT NOT NULL,
        PRIMARY KEY (thread_id, checkpoint_id))""",
)


def is_ready(database: Database) -> bool:
    if database.has_table("kit_format"):
        [(version,)] = database.query("SELECT MAX(version) FROM kit_format")
        if version != FORMAT:
            raise StorageError(
                f"{database.location} is in thread format {version}, and this version of the kit reads format "
                f"{FORMAT}. Upgrade langgraph-dspy-kit."
            )
    return database.has_table("kit_steps")


def create(database: Database, blob_type: str) -> None:
    """Add whatever is missing. The stock tables must be there."""
    with database.transaction():
        if is_ready(database):
            return
        for statement in (*(() if database.has_table("kit_format") else _FIRST_TABLES), *_ADDITIONS):
            database.execute(statement.format(blob=blob_type))
        # Release 0.1 noted an answered approval only in the record of its effect.
        effects = "SELECT thread_id, type, value FROM kit_records WHERE key LIKE ?"
        for thread_id, kind, value in database.query(effects, "effect:%"):
            Records(database).claim(thread_id, ANSWERED + database.serde.loads_typed((kind, value))["request"], True)
