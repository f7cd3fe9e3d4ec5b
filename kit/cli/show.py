"""`kit show`"""

import argparse

from kit.cli import options, output


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_task(parser)
    parser.add_argument("--limit", type=options.count, default=3, metavar="N", help="rows to run to see the prompts")
    parser.add_argument("--mermaid", action="store_true", help="print only the graph, as a Mermaid diagram")
    options.add_data(parser)


def run(args: argparse.Namespace) -> int:
    from kit.evaluation.overview import overview

    task = options.task(args)
    program = options.program(args, task)
    if args.mermaid:
        diagram = program.source.get_graph(xray=True).draw_mermaid(with_styles=False)
        output.show(diagram, {"mermaid": diagram})
        return 0
    rows = next(filter(None, map(task.split, options.SPLITS)), [])
    found = overview(program, options.limited(rows, args.limit))
    output.show(found, found.to_dict())
    return 0
