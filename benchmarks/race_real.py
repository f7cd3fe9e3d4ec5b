"""Race beside stock random search on a real model: `python -m benchmarks.race_real evals/snips.py`.

Each side has a reply cache of its own, which starts cold, and a log of every call that its compile paid for. Both are
kept in the folder, so the same command carries on after an interruption and the counts still cover the whole compile.
"""

import argparse
import json
import random
import re
import sys
from contextlib import redirect_stdout
from pathlib import Path
from statistics import fmean
from typing import Any

import dspy

import kit
from kit.evaluation.scripts import load_task
from kit.evaluation.statistics import mean_interval, paired_interval
from kit.files import write_atomically
from kit.models.meter import observe
from kit.models.usage import Call

SIDES = ("uncompiled", "race", "random-search")
Splits = dict[str, list[dspy.Example]]


def run_side(side: str, task: Any, splits: Splits, folder: Path, seed: int) -> None:
    dspy.configure_cache(disk_cache_dir=str(folder / f"{side}-cache"))
    subject = task.graph if side == "uncompiled" else compile_side(side, task, splits, folder, seed)
    options = task.options if side == "uncompiled" else {}
    report = kit.evaluate(subject, task.metric, splits["test"], **options)
    if not report.complete:
        raise SystemExit(f"The test stopped early: {report.stopped}. Run the same command to carry on.")
    write_atomically(folder / f"{side}.json", json.dumps([row.score for row in report.rows]))


def compile_side(side: str, task: Any, splits: Splits, folder: Path, seed: int) -> dspy.Module:
    with (folder / f"{side}-calls.log").open("a", buffering=1) as log:

        def record(call: Call) -> None:
            if not call.replayed:
                log.write(f"{call.input_tokens or 0}\n")

        stop_recording = observe(record)
        try:
            data: dict[str, Any] = {"train": splits["train"], "val": splits["val"]}
            result = kit.compile(task.graph, task.metric, **data, optimizer=side, seed=seed, **task.options)
        finally:
            stop_recording()
    result.program.save(folder / f"{side}-program.json")
    return result.program


def table(folder: Path) -> str:
    scores = {side: json.loads(path.read_text()) for side in SIDES if (path := folder / f"{side}.json").exists()}
    lines = [
        "| Program | Calls | Input tokens | Test score (95% interval) | Race's lead in points |",
        "| --- " * 5 + "|",
    ]
    for side, own in scores.items():
        log = folder / f"{side}-calls.log"
        tokens = [int(count) for count in log.read_text().split()] if log.exists() else []
        low, high = mean_interval(own)
        lead = _lead(own, scores["race"]) if side != "race" and "race" in scores else ""
        lines.append(
            f"| {side} | {len(tokens):,} | {sum(tokens):,} | {fmean(own):.1%} ({low:.1%} to {high:.1%}) | {lead} |"
        )
    return "\n".join(lines)


def _lead(theirs: list[float], ours: list[float]) -> str:
    low, high = paired_interval(theirs, ours)
    return f"{100 * (fmean(ours) - fmean(theirs)):+.1f} ({100 * low:+.1f} to {100 * high:+.1f})"


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", help="an eval script, such as evals/snips.py or evals/multihop.py")
    for split, most in (("train", 100), ("val", 50), ("test", 200)):
        parser.add_argument(f"--{split}", type=int, default=most, help=f"at most so many rows (default {most})")
    parser.add_argument("--sides", nargs="*", choices=SIDES, default=SIDES, help="none only prints the table")
    parser.add_argument("--lm", help="in place of the script's model")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0], help="each draws its own rows")
    parser.add_argument("--folder", type=Path, default=Path(".kit/race_real"))
    args = parser.parse_args(argv)

    task = load_task(args.task)
    with dspy.context(lm=kit.lm(args.lm or task.lm)):
        for seed in args.seeds:
            compare(task, seed, args)


def compare(task: Any, seed: int, args: argparse.Namespace) -> None:
    splits = {}
    for split in ("train", "val", "test"):
        rows = task.split(split) or []
        splits[split] = random.Random(seed).sample(rows, len(rows))[: getattr(args, split)]
    sizes = ", ".join(f"{len(rows)} {split}" for split, rows in splits.items())
    title = f"{Path(args.task).stem}, {dspy.settings.lm.model}, {sizes}, seed {seed}"
    folder = args.folder / re.sub(r"\W+", "-", title)
    folder.mkdir(parents=True, exist_ok=True)
    with redirect_stdout(sys.stderr):
        for side in args.sides:
            if not (folder / f"{side}.json").exists():
                run_side(side, task, splits, folder, seed)
    print(f"{title}\n\n{table(folder)}\n")


if __name__ == "__main__":
    main()
