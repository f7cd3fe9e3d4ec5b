"""`kit eval`"""

import argparse

from kit.cli import options, output


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_task(parser)
    parser.add_argument("--split", choices=options.SPLITS, default="test")
    parser.add_argument("--limit", type=options.count, metavar="N", help="score only N rows, the same ones each time")
    parser.add_argument("--trials", type=options.count, default=1, metavar="K", help="run each row K times")
    parser.add_argument("--name", help="the run's name in MLflow")
    group = parser.add_argument_group("files to write")
    group.add_argument("--save", metavar="FILE.json", help="the report, for `kit compare` and pytest")
    group.add_argument("--export", metavar="FILE", help="the rows, as CSV or JSONL")
    group.add_argument("--export-chats", metavar="FILE.jsonl", help="the calls of passing rows, for fine-tuning")
    group.add_argument("--append-failures", metavar="FILE", help="add the failed rows to a data file")
    options.add_data(parser)
    options.add_budget(parser)
    options.add_temporal(parser)


def run(args: argparse.Namespace) -> int:
    import kit
    from kit.evaluation.evaluate import Interrupted
    from kit.evaluation.export import writable
    from kit.files import check_writable

    task = options.task(args)
    program, metric = options.program(args, task), options.required(task, "metric")
    rows = options.limited(options.required(task, args.split), args.limit)
    files = {"save": args.save, "export": args.export}
    files |= {"export_chats": args.export_chats, "append_regressions": args.append_failures}
    for path in filter(None, files.values()):
        check_writable(path)
    for path in filter(None, (args.export, args.append_failures)):
        writable(path)
    kit.track()
    with options.fleet(args, task):
        report = kit.evaluate(
            program,
            metric,
            rows,
            trials=args.trials,
            workers=args.workers,
            budget=options.budget(args),
            checks=task.checks,
            group_by=task.group_by,
            keep_calls=bool(args.export_chats),
            name=args.name or f"eval {options.task_name(args)}",
        )
    output.show(report, report.to_dict())
    for method, path in files.items():
        if path:
            getattr(report, method)(path)
    if isinstance(report.stopped, Interrupted):
        return output.INTERRUPTED
    return 0 if report.complete and report.errors < len(rows) * args.trials else 1
