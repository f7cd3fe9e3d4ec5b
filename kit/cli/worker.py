"""`kit worker`"""

import argparse

from kit import context
from kit.cli import options, output


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_task(parser)
    options.add_temporal(parser, required=True)
    parser.add_argument("--workers", "--slots", type=options.count, metavar="N", help="rows or nodes to run at once")
    parser.add_argument("--teacher-lm", metavar="MODEL", help="also serve this model, for a compile that names it")
    options.add_data(parser)


def run(args: argparse.Namespace) -> int:
    import asyncio

    import dspy

    import kit
    from kit.models.factory import suggested_workers
    from kit.temporal import serve

    task = options.task(args)
    graph = options.program(args, task).graph if args.program else None
    others = [*task.offered_models, *([kit.lm(args.teacher_lm)] if args.teacher_lm else [])]
    slots = args.workers or suggested_workers(context.current().lm or dspy.settings.lm)
    shared = options.shared_with_workers(args)
    kit.track()
    asyncio.run(serve(args.temporal, args.task, task, slots=slots, graph=graph, options=shared, other_models=others))
    output.show("Stopped.", {"stopped": True})
    return 0
