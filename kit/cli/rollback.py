"""`kit rollback`"""

import argparse

from kit.cli import options, output


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("alias", metavar="NAME@ALIAS", help="such as support@production")
    options.add_json(parser)
    parser.set_defaults(reads_store=True)


def run(args: argparse.Namespace) -> int:
    from kit.tracking import rollback

    promotion = rollback(args.alias)
    output.show(promotion, promotion._asdict())
    return 0
