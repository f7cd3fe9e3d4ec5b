"""`kit traces`"""

import argparse
import shlex

from kit.cli import options, output


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("task", nargs="?", metavar="TASK", help="an eval script, whose metric names the label")
    parser.add_argument("--out", metavar="FILE", help="write the rows, as CSV, TSV, JSON or JSONL")
    parser.add_argument("--inputs", metavar="NAME,...", help="keep only these inputs")
    options.add_traces(parser)
    options.add_json(parser)


def run(args: argparse.Namespace) -> int:
    from kit.evaluation.export import writable
    from kit.evaluation.scripts import load_task
    from kit.evaluation.traces.columns import REPLAYED
    from kit.evaluation.traces.review import write_for_review
    from kit.evaluation.traces.tasks import read_for
    from kit.files import check_writable

    if args.out:
        check_writable(writable(args.out))
    reading = read_for(load_task(args.task) if args.task else None, options.trace_options(args))
    if not args.out:
        output.show(f"{reading}\nWrite them for review with --out FILE.", reading.to_dict())
        return 0
    added, outdated = write_for_review(args.out, reading.rows)
    inputs = dict.fromkeys(name for row in reading.rows for name in row.inputs() if name not in REPLAYED)
    command = shlex.join(["kit", "compile", args.task or "TASK", "--data", args.out, "--inputs", ",".join(inputs)])
    text = f"{reading}\nAdded {added:,} to {args.out}. Once you have reviewed them, run: {command}"
    if outdated:
        mend = "To take it, delete their rows and run this again"
        text += f"\nSome traces in the file have newer feedback. {mend}: {', '.join(outdated)}"
    output.show(text, reading.to_dict() | {"out": args.out, "added": added, "outdated": outdated})
    return 0
