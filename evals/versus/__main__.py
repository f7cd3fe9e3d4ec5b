"""Runs the same work on the minis and on the real frameworks, and fails if they disagree."""

import argparse
import sys
from collections.abc import Sequence
from dataclasses import asdict
from importlib import import_module

import dspy

import kit
from evals.command import exit_with, markdown, real_model
from evals.versus import durable, harness, multihop, simulated, tickets, tracing, werewolf
from evals.versus.pairs import Pair, Row, compare, measure
from kit import progress, tracking
from kit.models.factory import describe
from kit.redaction import redact
from kit.testing import scripted_lm

PAIRS = [multihop.PAIR, tickets.PAIR, durable.PAIR, tracing.PAIR, harness.PAIR, werewolf.PAIR]
VERDICTS = {True: "same", False: "DIFFERENT", None: ""}


def main(argv: Sequence[str] | None = None, pairs: Sequence[Pair] = PAIRS) -> int:
    parser = argparse.ArgumentParser(prog="python -m evals.versus", description=__doc__)
    parser.add_argument("--lm", metavar="MODEL", help="a real model, such as local, in place of the simulated one")
    parser.add_argument("--temporal", metavar="ADDRESS", help="also compare the durable mini with this Temporal server")
    args = parser.parse_args(argv)
    if args.temporal:
        pairs = [*pairs, import_module("evals.versus.temporal").pair(args.temporal)]
    # The sides ask in turn. A real model's reply is cached, so equal requests get equal replies, and are paid for once.
    lm = real_model(args.lm) if args.lm else scripted_lm(simulated.reply, name="simulated", record=False)

    rows: list[Row] = []
    for pair in pairs:
        progress.say(f"Comparing with {pair.name}")
        with dspy.context(lm=lm):
            rows += compare(pair)
        rows += measure(pair)

    checks, failed = [row for row in rows if row.agrees is not None], [row for row in rows if row.agrees is False]
    cells = [(row.pair, row.compared, VERDICTS[row.agrees], row.mini, row.real) for row in rows]
    table = markdown(("Mini beside", "Compared", "Result", "Mini", "Real"), cells)
    print(f"{table}\n\n{len(checks) - len(failed)} of {len(checks)} checks agree. Model: {lm.model}.")
    for row in failed:
        print(redact(f"\n{row.pair}: {row.compared}\n{row.detail}"), file=sys.stderr)

    kit.track()
    with tracking.run("versus", describe(lm)) as run:
        run.metrics({"checks": len(checks), "disagreements": len(failed)})
        run.table("versus.json", map(asdict, rows))
        run.text("versus.md", table)
        if failed:
            run.fail()
    return 1 if failed else 0


if __name__ == "__main__":
    exit_with(main)
