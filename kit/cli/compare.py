"""`kit compare`"""

import argparse

from kit.cli import options, output
from kit.errors import KitError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("before", metavar="RUN", help="a run's id, the start of it, its name, or a saved report")
    parser.add_argument("after", metavar="RUN", nargs="+", help="the runs to compare with the first")
    parser.add_argument("--limit", type=options.count, default=20, metavar="N", help="changed rows to list")
    options.add_group_by(parser)
    options.add_json(parser)


def run(args: argparse.Namespace) -> int:
    from kit.evaluation import wording
    from kit.evaluation.comparison_table import ComparisonTable

    table = ComparisonTable.of(((name, name) for name in (args.before, *args.after)), args.group_by)
    if empty := [line.name for line in table if not line.report.rows]:
        raise KitError(f"{empty[0]} finished no row, so there is nothing to compare. Evaluate it again.")
    if len(table) == 2 and (comparison := table[1].comparison):
        saving = f"saving: {comparison.saving}" if comparison.saving else ""
        text = "\n".join(filter(None, [str(comparison), saving, comparison.changes(args.limit)]))
        output.show(f"{text}\n\n{table}", comparison.to_dict() | table.to_dict())
    else:
        losses = [(f"{name} is worse on", c.losses()) for name, _, c in table if c and c.worse_groups]
        output.show(f"{table}\n\n{wording.columns(losses)}" if losses else table, table.to_dict())
    return int(table.any_worse)
