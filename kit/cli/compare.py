"""`kit compare`"""

import argparse

from kit.cli import options, output


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("before", metavar="RUN", help="a run's id, the start of it, its name, or a saved report")
    parser.add_argument("after", metavar="RUN")
    parser.add_argument("--limit", type=options.count, default=20, metavar="N", help="changed rows to list")
    options.add_group_by(parser)
    options.add_json(parser)


def run(args: argparse.Namespace) -> int:
    import kit

    comparison = kit.compare(args.before, args.after, group_by=args.group_by)
    output.show(f"{comparison}\n{comparison.changes(args.limit)}".strip(), comparison.to_dict())
    return 0
