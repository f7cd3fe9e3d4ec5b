"""Scores of the example designs on the local model: python -m benchmarks.gallery NAME... [--compile [OPTIMIZER]]

Each design runs rows from another seed than those of evals/NAME.py, on which it was written. A row of the table is
printed as its design ends. Replies are cached on disk, so a run that is cut short carries on where it stopped.
`--estimate` runs a few rows of each design and says what a compile would cost. Brackets hold 95% intervals.
"""

import argparse
import dataclasses
import sys
from collections import Counter
from importlib import import_module
from typing import Any

import dspy

import kit
from kit.cli.compile import OPTIMIZERS
from kit.cli.options import SPLITS, count, limited
from kit.evaluation.report import Report
from kit.evaluation.wording import Estimate

# Test rows, with the cheapest designs first. Sixty show a gain of about 20 points. A design with fewer has no more
# distinct rows, or grades many questions in each. Werewolf is mostly luck.
DESIGNS = {
    "assistant": 60,
    "multihop": 60,
    "search": 60,
    "agent": 36,
    "rewoo": 60,
    "reflexion": 60,
    "coder": 30,
    "tickets": None,
    "memory": 60,
    "team": 30,
    "multihop_options": 60,
    "screen": 60,
    "supervisor": 30,
    "roleplay": 60,
    "werewolf": 200,
    "planner": 60,
    "evolve": 24,
}
COLUMNS = ["Design", "Test rows", "As written", "Compiled", "Verdict", "Calls to compile", "Calls a row", "Exits"]


class Estimated(Exception):
    """Ends a compile before its search."""


def line(*cells: object) -> str:
    return f"| {' | '.join(map(str, cells))} |".replace("95% interval ", "")


def score(report: Report) -> str:
    if not report.complete or report.score is None:
        raise report.stopped or kit.KitError("No row was scored.")
    return str(Estimate(report.score, report.interval))


def exits(report: Report) -> str:
    statuses = Counter("crashed" if row.error else row.outputs.get("status", "ended") for row in report.rows)
    return ", ".join(f"{status} {rows}" for status, rows in statuses.most_common())


def fresh_task(name: str, seed: int) -> kit.Task:
    script = import_module(f"evals.{name}")
    drawn = script.sample(seed, rows) if (rows := DESIGNS[name]) else script.sample(seed)
    if name == "evolve":  # The benchmark approves every proposal. They run in a sandbox.
        drawn["on_interrupt"] = lambda request: True
    return dataclasses.replace(script.task, **drawn)


def measure(
    name: str, optimizer: str | None, limit: int | None, model: Any, seed: int = 1, estimate: bool = False
) -> str:
    def announce(cost: object) -> None:
        if estimate:
            raise Estimated(line(f"`{name}`", cost))

    task: Any = fresh_task(name, seed)
    splits: dict[str, Any] = {split: limited(task.split(split) or [], limit) for split in SPLITS}
    options = task.options | {"lm": model}
    with dspy.context(lm=task.lm and kit.lm(task.lm)):
        if optimizer:
            search: dict[str, Any] = {"optimizer": optimizer, "space": task.space, "seed": seed}
            try:
                result = kit.compile(task.graph, task.metric, **splits, **search, **options, on_estimate=announce)
            except Estimated as found:
                return str(found)
            assert result.before and result.after
            calls = f"{result.usage.total.calls:,}"
            last, scores = result.after, [score(result.before), score(result.after), result.verdict, calls]
        else:
            last = kit.evaluate(task.graph, task.metric, splits["test"], **options)
            scores = [score(last), "", "", ""]
    return line(f"`{name}`", len(last.rows), *scores, f"{last.per_row['calls']:.1f}", exits(last))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"default: {', '.join(DESIGNS)}")
    parser.add_argument("--compile", nargs="?", const="race", choices=OPTIMIZERS, help="also compile (default: race)")
    parser.add_argument("--estimate", action="store_true", help="print what each compile would cost, and stop")
    parser.add_argument("--seed", type=count, default=1, help="of the rows and the search (default: 1)")
    parser.add_argument("--limit", type=count, metavar="N", help="use at most N rows of each split")
    parser.add_argument("--lm", metavar="MODEL", help="default: each task's own")
    args = parser.parse_args()
    if unknown := set(args.names) - set(DESIGNS):
        parser.error(f"there is no design {min(unknown)}; choose from {', '.join(DESIGNS)}")
    columns = ["Design", "To compile"] if args.estimate else COLUMNS
    print(line(*columns), line(*["---"] * len(columns)), sep="\n", flush=True)
    optimizer, failed = args.compile or ("race" if args.estimate else None), False
    for name in args.names or DESIGNS:
        try:
            print(measure(name, optimizer, args.limit, args.lm, args.seed, args.estimate), flush=True)
        except kit.KitError as error:  # Such as a missing browser. The other designs can still run.
            print(f"{name}: {error}", file=sys.stderr)
            failed = True
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
