"""Four agent designs with a calculator, beside plain chain of thought: python -m benchmarks.arithmetic [NAME...]

All run uncompiled on the local model, one row at a time. GSM8K is included when KIT_DATA names its folder (see
evals/gsm8k.py). A row that came wholly from the reply cache has no latency: set DSPY_CACHEDIR to an empty folder.
"""

import argparse
import os
from statistics import median
from typing import Any

import dspy

import kit
from benchmarks.gallery import line, score
from evals import gsm8k, word_problems
from graphs import agent, one_step, planner, reflexion, rewoo
from kit.cli.options import count, limited
from programs.arithmetic import Solve
from programs.calculator import calculate

COLUMNS = ["Problems", "Design", "Rows", "Score", "Calls a row", "Tokens a row", "Median seconds"]
# Each design's graph, its input, and the longest reply. Only chain of thought needs room to reason in prose.
DESIGNS: dict[str, tuple[Any, str, int]] = {
    "chain-of-thought": (one_step.build(dspy.ChainOfThought(Solve)), "question", 256),
    "agent": (agent.build([calculate]), "request", 64),
    "planner": (planner.build([calculate], turns_a_step=2), "question", 64),
    "rewoo": (rewoo.build(calculate), "question", 64),
    "reflexion": (reflexion.build(), "question", 64),
}


def measure(name: str, problems: list[dspy.Example], model: str | None) -> list[object]:
    graph, key, max_tokens = DESIGNS[name]
    rows = kit.examples(({key: row.question, "answer": row.answer} for row in problems), inputs=key)
    with dspy.context(lm=kit.lm(model) if model else kit.lm("local", max_tokens=max_tokens)):
        report = kit.evaluate(graph, kit.graders.numeric(tolerance=1e-6), rows, workers=1)
    seconds = [row.seconds for row in report.rows if row.usage.calls]
    costs = [f"{report.per_row['calls']:.1f}", f"{report.per_row['tokens']:,.0f}"]
    return [f"`{name}`", len(rows), score(report), *costs, f"{median(seconds):.1f}" if seconds else "cached"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"default: {', '.join(DESIGNS)}")
    parser.add_argument("--limit", type=count, default=12, metavar="N", help="rows of each set (default: 12)")
    parser.add_argument("--lm", metavar="MODEL", help="default: local")
    args = parser.parse_args()
    if unknown := set(args.names) - set(DESIGNS):
        parser.error(f"there is no design {min(unknown)}; choose from {', '.join(DESIGNS)}")
    sets = {"generated": word_problems.splits()["test"]}
    if os.environ.get("KIT_DATA"):
        sets["GSM8K"] = gsm8k.read("test")
    print(line(*COLUMNS), line(*["---"] * len(COLUMNS)), sep="\n")
    for title, problems in sets.items():
        for name in args.names or DESIGNS:
            print(line(title, *measure(name, limited(problems, args.limit), args.lm)), flush=True)


if __name__ == "__main__":
    main()
