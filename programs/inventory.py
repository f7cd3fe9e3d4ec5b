"""A game's inventory in SQLite, and the tools through which an agent reaches it."""

import sqlite3
import threading
from functools import cached_property
from pathlib import Path
from typing import Annotated, Literal, get_args

from pydantic import Field

import kit
from kit.runtime.skills import Skills
from kit.runtime.tools import FromContext, ToolError, effect_key

Item = Literal["apples", "arrows", "coins", "gems", "potions", "ropes"]
PLAYERS = ["Archer", "Bard", "Druid", "Knight", "Monk", "Ranger", "Smith", "Warden"]
STARTING_COUNT = 10

_TABLES = """
CREATE TABLE IF NOT EXISTS holdings (player, item, count CHECK (count >= 0), PRIMARY KEY (player, item));
CREATE TABLE IF NOT EXISTS transfers (key PRIMARY KEY, receipt);
"""


class World:
    """Who holds what. Without a path, it is a throwaway world in memory."""

    def __init__(self, path: str | None = None) -> None:
        self.path = path
        self._lock = threading.Lock()

    def holdings(self) -> dict[tuple[str, str], int]:
        with self._lock:
            return {(player, item): count for player, item, count in self._db.execute("SELECT * FROM holdings")}

    def transfer(self, key: str, sender: str, recipient: str, item: str, count: int, *, dry: bool = False) -> str:
        """One transaction, which also records `key`: asked again after a lost reply, it only repeats the receipt."""
        with self._lock, self._db as db:
            db.execute("BEGIN IMMEDIATE")
            if done := db.execute("SELECT receipt FROM transfers WHERE key = ?", [key]).fetchone():
                return done[0]
            self._add(sender, item, -count)
            self._add(recipient, item, count)
            receipt = f"Sent {count} {item} to {recipient}."
            db.execute("INSERT INTO transfers VALUES (?, ?)", [key, receipt])
            if dry:
                db.rollback()
            return receipt

    def _add(self, player: str, item: str, count: int) -> None:
        held = self._db.execute("SELECT count FROM holdings WHERE player = ? AND item = ?", [player, item]).fetchone()
        if held is None:
            raise ToolError(f"There is no player {player}. The players are {', '.join(PLAYERS)}.")
        if held[0] + count < 0:
            raise ToolError(f"You have only {held[0]} {item}.")
        self._db.execute("UPDATE holdings SET count = count + ? WHERE player = ? AND item = ?", [count, player, item])

    @cached_property
    def _db(self) -> sqlite3.Connection:
        if self.path:
            Path(self.path).parent.mkdir(parents=True, exist_ok=True)
        with sqlite3.connect(self.path or ":memory:", check_same_thread=False) as db:
            db.executescript(_TABLES)
            start = [(player, item, STARTING_COUNT) for player in PLAYERS for item in get_args(Item)]
            db.executemany("INSERT OR IGNORE INTO holdings VALUES (?, ?, ?)", start)
        return db


@kit.tool
def inventory(sender: FromContext[str], world: FromContext[World]) -> str:
    """List your items."""
    return ", ".join(f"{count} {item}" for (player, item), count in world.holdings().items() if player == sender)


def _stand_in(recipient: str, item: str, count: int, sender: str, world: World) -> str:
    """An evaluation or a replay may change a throwaway world, but never a saved one."""
    return world.transfer(effect_key(), sender, recipient.title(), item, count, dry=world.path is not None)


@kit.tool(once=True, stand_in=_stand_in)
def transfer(
    count: Annotated[int, Field(gt=0)], item: Item, recipient: str, sender: FromContext[str], world: FromContext[World]
) -> str:
    """Give items to a player."""
    return world.transfer(effect_key(), sender, recipient.title(), item, count)


load_skill = Skills(Path(__file__).parent / "skills").tool
TOOLS = [transfer, inventory, load_skill]
