"""`kit check`"""

import argparse
from typing import Any

from kit.cli import options, output

LIMITS = ("min_score", "max_dollars_per_row", "max_tokens_per_row")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_task(parser, needs_program=True)
    parser.add_argument("--split", choices=options.SPLITS, default="test")
    parser.add_argument("--trials", type=options.count, default=1, metavar="K", help="run each row K times")
    parser.add_argument("--summary", metavar="FILE.md", help="also write the result as Markdown, for a pull request")
    group = parser.add_argument_group("what fails the check, besides drift")
    number: dict[str, Any] = {"type": options.amount, "metavar": "N"}
    group.add_argument("--tolerance", help="the largest drop in score, from 0 to 1 (default: 0.03)", **number)
    group.add_argument("--baseline", metavar="RUN", help="a saved report or a run, in place of the recorded score")
    group.add_argument("--min-score", help="the lowest score, from 0 to 1", **number)
    group.add_argument("--max-dollars-per-row", help="the highest mean cost of a row", **number)
    group.add_argument("--max-tokens-per-row", help="the same in tokens", **number)
    options.add_data(parser)
    options.add_budget(parser)
    options.add_temporal(parser)


def run(args: argparse.Namespace) -> int:
    import kit
    from kit.bridge.catalog import ProgramMismatch
    from kit.evaluation.check import TOLERANCE, CheckResult
    from kit.evaluation.evaluate import Interrupted
    from kit.files import check_writable, write_atomically

    task = options.task(args)
    metric, rows = options.required(task, "metric"), options.required(task, args.split)
    if args.summary:
        check_writable(args.summary)
    try:
        program = options.program(args, task)
    except ProgramMismatch as error:
        result = CheckResult.drifted(error)
    else:
        kit.track()
        with options.fleet(args, task):
            result = kit.check(
                program,
                metric,
                rows,
                tolerance=TOLERANCE if args.tolerance is None else args.tolerance,
                baseline=args.baseline,
                **{name: getattr(task if vars(args)[name] is None else args, name) for name in LIMITS},
                trials=args.trials,
                workers=args.workers,
                budget=options.budget(args),
                checks=task.checks,
                name=f"check {options.task_name(args)}",
            )
    output.show(result, result.to_dict())
    if args.summary:
        write_atomically(args.summary, result.markdown())
    if result.report and isinstance(result.report.stopped, Interrupted):
        return output.INTERRUPTED
    return 0 if result.passed else 1
