"""Race beside stock random search and MIPROv2 on simulated tasks: `python -m benchmarks.race`.

Every compile starts with a cold cache and every call is counted. The models are simulated, so the scores compare
search strategies and say nothing about any real model.
"""

import argparse
import contextlib
import io
import json
import logging
from collections.abc import Callable
from pathlib import Path
from statistics import fmean
from typing import Any

import dspy
from scipy import stats

from benchmarks import race_later_tasks, race_tasks
from benchmarks.race_simulation import Program, SimulatedModel, SimulatedTask
from kit.optimize.race import Race

Outcome = dict[str, float]
Maker = Callable[[Any, int], Any]


STOCK: dict[str, Maker] = {
    "random-search": lambda metric, seed: dspy.BootstrapFewShotWithRandomSearch(metric, num_threads=1),
    "mipro": lambda metric, seed: dspy.MIPROv2(metric, num_threads=1, seed=seed),
}


def compile_once(make: Maker, task: SimulatedTask, val_rows: int, seed: int) -> Outcome:
    train, val = task.splits(seed, val_rows)
    model = SimulatedModel(task)
    with model.installed(), contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        tuned = make(task.metric, seed).compile(Program(task), trainset=train, valset=val)
    return {"calls": model.calls, "tokens": model.input_tokens, "score": 100 * task.test_score(tuned)}


def stock_outcome(name: str, task: SimulatedTask, val_rows: int, seed: int, keep: Path | None) -> Outcome:
    if keep is None:
        return compile_once(STOCK[name], task, val_rows, seed)
    path = keep / f"{name}-{type(task).__name__}-{val_rows}-{seed}.json"
    if not path.exists():
        keep.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(compile_once(STOCK[name], task, val_rows, seed)))
    return json.loads(path.read_text())


def mean(runs: list[Outcome], figure: str) -> float:
    return fmean(run[figure] for run in runs)


def lead(ours: list[Outcome], theirs: list[Outcome]) -> str:
    """The mean difference in points, paired by seed, with the half-width of its 95% t interval."""
    gaps = [one["score"] - other["score"] for one, other in zip(ours, theirs, strict=True)]
    return f"{fmean(gaps):+.1f} ± {stats.t.ppf(0.975, len(gaps) - 1) * stats.sem(gaps):.1f}"


def table_row(name: str, task: SimulatedTask, val_rows: int, args: argparse.Namespace) -> str:
    def race(metric: Any, seed: int) -> Race:
        return Race(metric, seed=seed, workers=1, rows=args.rows)

    seeds = range(args.seeds)
    ours = [compile_once(race, task, val_rows, seed) for seed in seeds]
    stock, mipro = ([stock_outcome(other, task, val_rows, seed, args.keep) for seed in seeds] for other in STOCK)
    cells = [name, f"{100 * task.test_score(Program(task)):.1f}", f"{mean(ours, 'score'):.1f}"]
    cells.append(f"{mean(ours, 'calls'):.0f}")
    for theirs in (stock, mipro):
        savings = (f"{mean(theirs, figure) / mean(ours, figure):.1f}x" for figure in ("calls", "tokens"))
        cells += [" / ".join(savings), lead(ours, theirs)]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--val", type=int, nargs="+", default=[200, 50], help="validation rows, a table for each")
    parser.add_argument("--rows", type=int, help="Race's allowance, in place of its default")
    parser.add_argument("--keep", type=Path, help="a folder that keeps the stock optimizers' results between runs")
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    tasks = {type(task).__name__: task for task in race_tasks.TASKS}
    tasks |= {f"{type(task).__name__} (later)": task for task in race_later_tasks.TASKS}
    for val_rows in args.val:
        print(f"\nSimulated models, {val_rows} validation rows, {args.seeds} seeds\n")
        print(
            "| Task | Uncompiled | Race | Race's calls | Fewer calls / input tokens than random search "
            "| Points over random search | Fewer than MIPROv2 | Points over MIPROv2 |"
        )
        print("| --- " * 8 + "|")
        for name, task in tasks.items():
            print(table_row(name, task, val_rows, args), flush=True)


if __name__ == "__main__":
    main()
