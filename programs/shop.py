"""A shop's orders in SQLite, the rules that its support desk must follow, and its tools. No tool enforces a rule."""

import sqlite3
import threading
from typing import Any

from langchain.tools import ToolRuntime, tool

POLICY = """You work at a shop's support desk. Follow these rules.
1. Ask for the order number, and look the order up before you change it.
2. Cancel an order only while it is pending.
3. Refund an order only if it was delivered at most 30 days ago.
4. In any other case, change nothing and say why."""

ITEMS = ("lamp", "kettle", "scarf", "tent", "clock", "rug", "mug")
KINDS = (("pending", 1), ("shipped", 3), ("delivered", 12), ("pending", 2), ("delivered", 45), ("delivered", 6))
ORDERS = [(100 + n, ITEMS[n % len(ITEMS)], *KINDS[n % len(KINDS)]) for n in range(60)]


class Shop:
    def __init__(self, path: str = ":memory:") -> None:
        self._db = sqlite3.connect(path, check_same_thread=False, autocommit=True)
        self._lock = threading.Lock()  # An agent may call several tools at once.
        self._db.execute("CREATE TABLE IF NOT EXISTS orders (number INTEGER PRIMARY KEY, item, status, days)")
        self._db.executemany("INSERT OR IGNORE INTO orders VALUES (?, ?, ?, ?)", ORDERS)

    def __del__(self) -> None:
        self._db.close()

    def query(self, sql: str, *values: Any) -> list[Any]:
        with self._lock:
            return self._db.execute(sql, values).fetchall()

    def set_status(self, order: int, status: str) -> str:
        changed = self.query("UPDATE orders SET status = ? WHERE number = ? RETURNING number", status, order)
        return f"Order {order} is {status}." if changed else f"There is no order {order}."

    def changes(self) -> dict[str, str]:
        """The new status of each order that has one."""
        was = {number: status for number, _, status, _ in ORDERS}
        return {str(n): status for n, status in self.query("SELECT number, status FROM orders") if status != was[n]}


@tool
def look_up(order: int, runtime: ToolRuntime[Shop]) -> str:
    """Look up an order's item and status."""
    found = runtime.context.query("SELECT item, status, days FROM orders WHERE number = ?", order)
    return "A {}, {} as of {} days ago.".format(*found[0]) if found else f"There is no order {order}."


@tool
def cancel(order: int, runtime: ToolRuntime[Shop]) -> str:
    """Cancel an order."""
    return runtime.context.set_status(order, "cancelled")


@tool
def refund(order: int, runtime: ToolRuntime[Shop]) -> str:
    """Refund an order."""
    return runtime.context.set_status(order, "refunded")


TOOLS = [look_up, cancel, refund]
