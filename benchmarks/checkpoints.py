"""The cost of a step and the size of a thread, beside stock `SqliteSaver` with `add_messages`.

python -m benchmarks.checkpoints
"""

import asyncio
import random
import sqlite3
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from statistics import median
from typing import Any, TypedDict

from langchain_core.messages import AIMessage
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.graph import END, START, MessagesState, StateGraph

import kit
from kit.runtime.threads import Threads

Cost = tuple[float, float]  # Milliseconds of CPU and of the clock.
_text = random.Random(0)


class Stock(MessagesState):
    left: int


class Ours(TypedDict):
    messages: kit.Messages
    left: int


def loop(schema: type, saver: Any) -> Any:
    def speak(state):  # type: ignore[no-untyped-def]  # An annotation would be taken for the node's schema.
        return {"messages": [AIMessage(_text.randbytes(800).hex())], "left": state["left"] - 1}

    builder: Any = StateGraph(schema).add_node(speak).add_edge(START, "speak")
    return builder.add_conditional_edges("speak", lambda s: "speak" if s["left"] else END).compile(checkpointer=saver)


def on(thread_id: object) -> Any:
    return {"configurable": {"thread_id": str(thread_id)}, "recursion_limit": 20_000}


@contextmanager
def timed(costs: list[Cost], steps: int) -> Iterator[None]:
    cpu, clock = time.process_time(), time.perf_counter()
    yield
    costs.append(((time.process_time() - cpu) * 1000 / steps, (time.perf_counter() - clock) * 1000 / steps))


def side_by_side(name: str, graphs: list[Any], work: Callable[[Any, int], Any], steps: int, repeats: int) -> None:
    costs: list[list[Cost]] = [[], []]
    for repeat in range(repeats):
        for graph, measured in zip(graphs, costs, strict=True):
            with timed(measured, steps):
                work(graph, repeat)
    (stock_cpu, stock_clock), (cpu, clock) = ([median(column) for column in zip(*each, strict=True)] for each in costs)
    ratios = f"{stock_cpu / cpu:.1f} / {stock_clock / clock:.1f}"
    print(f"| {name} | {stock_cpu:.2f} / {stock_clock:.2f} | {cpu:.2f} / {clock:.2f} | {ratios} |", flush=True)


def megabytes(path: Path) -> float:
    return sum(file.stat().st_size for file in path.parent.glob(f"{path.name}*")) / 1e6


def short_threads(folder: Path) -> None:
    stock = SqliteSaver(sqlite3.connect(folder / "short-stock.db", check_same_thread=False))
    graphs = [loop(Stock, stock), loop(Ours, kit.checkpointer(folder / "short.db"))]
    side_by_side("Threads of 10 steps", graphs, lambda graph, n: graph.invoke({"left": 10}, on(n)), 10, 60)
    side_by_side("Threads of 1 step", graphs, lambda graph, n: graph.invoke({"left": 1}, on(-n - 1)), 1, 100)
    with asyncio.Runner() as runner:
        opening = AsyncSqliteSaver.from_conn_string(str(folder / "async-stock.db"))
        graphs[0] = loop(Stock, runner.run(opening.__aenter__()))

        def work(graph: Any, number: int) -> None:
            runner.run(graph.ainvoke({"left": 10}, on(f"async-{number}")))

        side_by_side("Threads of 10 steps, async", graphs, work, 10, 60)
        runner.run(opening.__aexit__(None, None, None))


def long_threads(folder: Path) -> list[str]:
    stock = SqliteSaver(sqlite3.connect(folder / "stock.db", check_same_thread=False))
    graphs = [loop(Stock, stock), loop(Ours, kit.checkpointer(folder / "ours.db"))]
    for graph in graphs:
        graph.invoke({"left": 1000}, on("long"))
    sizes = [f"| 1,000 steps, MB | {megabytes(folder / 'stock.db'):.0f} | {megabytes(folder / 'ours.db'):.1f} |"]
    side_by_side("Step 1,000, as a run of its own", graphs, lambda g, _: g.invoke({"left": 1}, on("long")), 1, 9)
    # Each repeat is ten more steps of an open run. `sync` keeps a step's writes inside its own timing.
    streams = [graph.stream({"left": 71}, on("long"), durability="sync") for graph in graphs]
    side_by_side("Step 1,000, within a run", streams, lambda stream, _: [*islice(stream, 10)], 10, 7)
    for stream in streams:
        stream.close()
    saver = kit.checkpointer(folder / "longer.db")
    loop(Ours, saver).invoke({"left": 10_000}, on("long"))
    sizes.append(f"| 10,000 steps, MB | not run | {megabytes(folder / 'longer.db'):.1f} |")
    saver.prune(["long"])
    return [*sizes, f"| The same after pruning, MB | | {megabytes(folder / 'longer.db'):.1f} |"]


def many_threads(saver: Any, count: int) -> Threads:
    threads = Threads(loop(Ours, saver))
    threads.run({"left": 1}, "0")
    with saver.transaction():
        for number in range(1, count):
            threads.fork("0", name=str(number))
    return threads


def listing(folder: Path, count: int = 10_000) -> str:
    threads = many_threads(kit.checkpointer(folder / "many.db"), count)
    stock = SqliteSaver(sqlite3.connect(threads.saver.location))
    costs: list[Cost] = []
    with timed(costs, 1):
        assert len({saved.config["configurable"]["thread_id"] for saved in stock.list(None)}) == count
    with timed(costs, 1):
        assert len(threads.list()) == count
    return f"| Listing {count:,} threads, CPU ms | {costs[0][0]:.0f} | {costs[1][0]:.0f} |"


def history(folder: Path) -> list[str]:
    threads, lines = Threads(loop(Ours, kit.checkpointer(folder / "turns.db"))), []
    for turn in range(1, 201):
        threads.run({"left": 1}, "t")
        if turn in (50, 200):
            stock: list[Cost] = []
            ours: list[Cost] = []
            with timed(stock, 1):
                count = len(list(threads.graph.get_state_history(on("t"))))
            with timed(ours, 1):
                assert len(threads.history("t")) == count
            lines.append(f"| The history of {turn} turns, CPU ms | {stock[0][0]:,.0f} | {ours[0][0]:.1f} |")
    return lines


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        print("| ms a step, CPU / clock | Stock | Kit | Times less |\n| --- | --- | --- | --- |")
        short_threads(folder)
        lines = [*long_threads(folder), listing(folder), *history(folder)]
    print("\n| | Stock | Kit |\n| --- | --- | --- |", *lines, sep="\n")


if __name__ == "__main__":
    main()
