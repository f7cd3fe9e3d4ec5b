"""Race beside the stock optimizers on a real model: `python -m benchmarks.race_real evals/snips.py`.

Each side has a reply cache of its own, which starts cold, and a log of every call that its compile paid for. Both are
kept in the folder, so the same command carries on after an interruption and the counts still cover the whole compile.
"""

import argparse
import dataclasses
import json
import os
import random
import re
import runpy
import sys
from contextlib import redirect_stdout
from pathlib import Path
from statistics import fmean
from typing import Any

import dspy

import kit
from kit.bridge.nearest.index import unit
from kit.evaluation.metric import grade
from kit.evaluation.scripts import load_task
from kit.evaluation.statistics import mean_interval, paired_interval
from kit.files import write_atomically
from kit.models.embedders import embedder
from kit.models.meter import meter, observe
from kit.models.replay import replayable
from kit.models.usage import Call

SIDES = ("uncompiled", "race", "random-search", "mipro", "knn", "nearest-label")
NEIGHBOURS = 8
Splits = dict[str, list[dspy.Example]]


def run_side(side: str, task: Any, splits: Splits, folder: Path, seed: int) -> None:
    dspy.configure_cache(disk_cache_dir=str(folder / f"{side}-cache"))
    if side in ("knn", "nearest-label"):
        scores, tokens = by_neighbours(side, task, splits)
    else:
        subject = task.graph if side == "uncompiled" else compile_side(side, task, splits, folder, seed)
        report = kit.evaluate(subject, task.metric, splits["test"], **(task.options if side == "uncompiled" else {}))
        if not report.complete:
            raise SystemExit(f"The test stopped early: {report.stopped}. Run the same command to carry on.")
        scores, tokens = [row.score for row in report.rows], report.per_row["tokens"] or 0
    write_atomically(folder / f"{side}.json", json.dumps({"scores": scores, "tokens": tokens}))


def by_neighbours(side: str, task: Any, splits: Splits) -> tuple[list[float], float]:
    """Stock `KNNFewShot`, which bootstraps anew for each row, or the nearest row's labels with no model at all."""
    vectors = embedder(os.environ.get("KIT_EMBEDDER", "local")).vectors
    vectorizer = dspy.Embedder(lambda texts: unit(vectors(texts)))
    if side == "knn":
        program = kit.GraphProgram(task.graph, **task.options).discover(splits["train"][:4])
        answer = dspy.KNNFewShot(NEIGHBOURS, splits["train"], vectorizer).compile(program)
    else:
        nearest = dspy.KNN(1, splits["train"], vectorizer)

        def answer(**inputs: Any) -> dspy.Prediction:
            return dspy.Prediction(**nearest(**inputs)[0].labels())

    with replayable(), meter() as spent:
        scores = [grade(task.metric, row, answer(**row.inputs())).score for row in splits["test"]]
    return scores, (spent.usage.total.tokens or 0) / len(scores)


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
    results = {side: json.loads(path.read_text()) for side in SIDES if (path := folder / f"{side}.json").exists()}
    scores = {side: result["scores"] for side, result in results.items()}
    lines = [
        "| Program | Calls | Input tokens | Test score (95% interval) | Race's lead in points | Tokens a row |",
        "| --- " * 6 + "|",
    ]
    for side, own in scores.items():
        log = folder / f"{side}-calls.log"
        tokens = [int(count) for count in log.read_text().split()] if log.exists() else []
        low, high = mean_interval(own)
        lead = _lead(own, scores["race"]) if side != "race" and "race" in scores else ""
        score, per_row = f"{fmean(own):.1%} ({low:.1%} to {high:.1%})", results[side]["tokens"] or 0
        lines.append(f"| {side} | {len(tokens):,} | {sum(tokens):,} | {score} | {lead} | {per_row:,.0f} |")
    return "\n".join(lines)


def _lead(theirs: list[float], ours: list[float]) -> str:
    low, high = paired_interval(theirs, ours)
    return f"{100 * (fmean(ours) - fmean(theirs)):+.1f} ({100 * low:+.1f} to {100 * high:+.1f})"


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", help="an eval script, such as evals/snips.py or evals/multihop.py")
    for split, most in (("train", 100), ("val", 50), ("test", 200)):
        parser.add_argument(f"--{split}", type=int, default=most, help=f"at most so many rows (default {most})")
    parser.add_argument("--sides", nargs="*", choices=SIDES, default=SIDES[:3], help="none only prints the table")
    parser.add_argument("--lm", help="in place of the script's model")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0], help="each draws its own rows")
    parser.add_argument("--folder", type=Path, default=Path(".kit/race_real"))
    parser.add_argument("--fresh", action="store_true", help="generate each seed's data with the script's `sample`")
    args = parser.parse_args(argv)

    task = load_task(args.task)
    with dspy.context(lm=kit.lm(args.lm or task.lm or "local")):
        for seed in args.seeds:
            drawn = runpy.run_path(args.task)["sample"](seed) if args.fresh else {}
            compare(dataclasses.replace(task, **drawn), seed, args)


def compare(task: Any, seed: int, args: argparse.Namespace) -> None:
    splits = {}
    for split in ("train", "val", "test"):
        rows = task.split(split) or []
        splits[split] = random.Random(seed).sample(rows, len(rows))[: getattr(args, split)]
    sizes = ", ".join(f"{len(rows)} {split}" for split, rows in splits.items())
    title = f"{Path(args.task).stem}, {dspy.settings.lm.model}, {sizes}, seed {seed}{', fresh' * args.fresh}"
    folder = args.folder / re.sub(r"\W+", "-", title)
    folder.mkdir(parents=True, exist_ok=True)
    with redirect_stdout(sys.stderr):
        for side in args.sides:
            if not (folder / f"{side}.json").exists():
                run_side(side, task, splits, folder, seed)
    print(f"{title}\n\n{table(folder)}\n")


if __name__ == "__main__":
    main()
