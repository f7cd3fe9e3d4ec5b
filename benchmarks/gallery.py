"""Scores of the example designs on the local model: python -m benchmarks.gallery NAME... [--compile [OPTIMIZER]]

Each design runs the test split of evals/NAME.py, as `kit eval` or `kit compile` would. Replies are cached on disk, so
a run that is cut short carries on where it stopped. Brackets hold 95% intervals.
"""

import argparse
from collections import Counter
from importlib import import_module
from typing import Any

import dspy

import kit
from kit.cli.compile import OPTIMIZERS
from kit.cli.options import SPLITS, count, limited
from kit.evaluation.report import Report
from kit.evaluation.wording import Estimate

DESIGNS = "multihop tickets search agent planner rewoo reflexion coder memory team roleplay werewolf".split()  # noqa: SIM905
COLUMNS = ["Design", "Test rows", "As written", "Compiled", "Verdict", "Calls a row", "Exits"]


def line(*cells: object) -> str:
    return f"| {' | '.join(map(str, cells))} |".replace("95% interval ", "")


def score(report: Report) -> str:
    assert report.complete and report.score is not None, report.stopped
    return str(Estimate(report.score, report.interval))


def exits(report: Report) -> str:
    statuses = Counter("crashed" if row.error else row.outputs.get("status", "ended") for row in report.rows)
    return ", ".join(f"{status} {rows}" for status, rows in statuses.most_common())


def measure(name: str, optimizer: str | None, limit: int | None, model: str | None) -> str:
    task = import_module(f"evals.{name}").task
    splits: dict[str, Any] = {split: limited(task.split(split), limit) for split in SPLITS}
    with dspy.context(lm=kit.lm(model or task.lm)):
        if optimizer:
            result = kit.compile(task.graph, task.metric, optimizer=optimizer, **splits, **task.options)
            assert result.before and result.after
            last, scores = result.after, [score(result.before), score(result.after), result.comparison]
        else:
            last = kit.evaluate(task.graph, task.metric, splits["test"], **task.options)
            scores = [score(last), "", ""]
    return line(f"`{name}`", len(last.rows), *scores, f"{last.per_row['calls']:.1f}", exits(last))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"default: {', '.join(DESIGNS)}")
    parser.add_argument("--compile", nargs="?", const="race", choices=OPTIMIZERS, help="also compile (default: race)")
    parser.add_argument("--limit", type=count, metavar="N", help="use at most N rows of each split")
    parser.add_argument("--lm", metavar="MODEL", help="default: each task's own")
    args = parser.parse_args()
    if unknown := set(args.names) - set(DESIGNS):
        parser.error(f"there is no design {min(unknown)}; choose from {', '.join(DESIGNS)}")
    print(line(*COLUMNS), line(*["---"] * len(COLUMNS)), sep="\n")
    for name in args.names or DESIGNS:
        print(measure(name, args.compile, args.limit, args.lm), flush=True)


if __name__ == "__main__":
    main()
