"""Measures the classic effects of tuning prompts on the multi-hop task, with DSPy and LangGraph."""

import argparse
from collections.abc import Sequence
from dataclasses import asdict, fields

import dspy

import kit
from evals.command import exit_with, markdown, real_model
from evals.lessons.findings import Finding, findings
from evals.lessons.simulated import Reader
from evals.lessons.study import SEARCH_ROWS, Study
from kit import tracking
from kit.models.factory import describe
from kit.testing import scripted_lm

SMALL = Study(rows=24, searches=2, candidates=5)


def parser() -> argparse.ArgumentParser:
    root = argparse.ArgumentParser(prog="python -m evals.lessons", description=__doc__)
    root.add_argument("--lm", metavar="MODEL", help="add a column for a real model, such as local")
    sizes = root.add_argument_group("size of the last column's study (defaults: simulated, and with --lm)")
    for name, meaning in ("rows", "test rows"), ("searches", "random searches"), ("candidates", "candidates a search"):
        defaults = f"{getattr(Study, name)}, {getattr(SMALL, name)}"
        sizes.add_argument(f"--{name}", type=int, metavar="N", help=f"{meaning} ({defaults})")
    knobs = root.add_argument_group("knobs of the simulated model, each the chance of")
    for knob in fields(Reader):
        meaning = f"{knob.metadata['of']} ({knob.default})"
        knobs.add_argument(
            f"--{knob.name.replace('_', '-')}", type=float, default=knob.default, metavar="P", help=meaning
        )
    return root


def main(argv: Sequence[str] | None = None) -> int:
    args = parser().parse_args(argv)
    reader = Reader(**{knob.name: getattr(args, knob.name) for knob in fields(Reader)})
    sizes = {size.name: given for size in fields(Study) if (given := getattr(args, size.name)) is not None}
    columns = [(scripted_lm(reader, name="simulated", record=False), Study(**{} if args.lm else sizes))]
    if args.lm:
        columns.append((real_model(args.lm), Study(**asdict(SMALL) | sizes)))

    results: dict[str, list[Finding]] = {}
    for lm, study in columns:
        with dspy.context(lm=lm):
            results[lm.model] = list(findings(study))
    rows = [(row[0].lesson, row[0].measure, *map(str, row)) for row in zip(*results.values(), strict=True)]
    table = markdown(("Lesson", "Measure", *results), rows)
    print(f"{table}\n\nIn brackets, the 95% interval of the change.")
    for lm, study in columns:
        searches = f"{study.searches} of {study.candidates} candidates, each with {SEARCH_ROWS} + {SEARCH_ROWS} rows"
        print(f"{lm.model}: {study.rows} test rows; searches: {searches}.")

    kit.track()
    with tracking.run("lessons", describe(columns[-1][0]) | asdict(columns[-1][1]) | asdict(reader)) as run:
        found = [(model, each) for model, column in results.items() for each in column]
        run.table("lessons.json", ({"model": model, **asdict(each), "verdict": each.verdict} for model, each in found))
        run.text("lessons.md", table)
    return 0


if __name__ == "__main__":
    exit_with(main)
