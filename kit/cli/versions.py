"""`kit versions`"""

import argparse

from kit.cli import options, output


def add_arguments(parser: argparse.ArgumentParser) -> None:
    default = "(default: the last two to go into service)"
    parser.add_argument("before", nargs="?", help=f"{options.PROGRAM_HELP}, its fingerprint, or untuned {default}")
    parser.add_argument("after", nargs="?")
    options.add_trace_search(parser)
    options.add_json(parser)
    parser.set_defaults(reads_store=True)


def run(args: argparse.Namespace) -> int:
    import kit

    search = {name: getattr(args, name) for name in ("filter", "thumb", "experiment")}
    comparison = kit.compare_versions(args.before, args.after, **search)
    output.show(comparison, comparison.to_dict())
    return 1 if comparison.verdict == "worse" else 0
