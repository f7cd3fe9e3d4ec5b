"""`kit promote`"""

import argparse

from kit.cli import options, output


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("program", metavar="PROGRAM", help=options.PROGRAM_HELP)
    parser.add_argument("alias", metavar="NAME@ALIAS", help="such as support@production")
    parser.add_argument("--force", action="store_true", help="promote it even if it tested worse")
    options.add_json(parser)
    parser.set_defaults(reads_store=True)


def run(args: argparse.Namespace) -> int:
    from kit.tracking import promote

    promotion = promote(args.program, args.alias, force=args.force)
    output.show(promotion, promotion._asdict())
    return 0
