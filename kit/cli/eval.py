"""`kit eval`"""

import argparse
import re
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kit.cli import options, output
from kit.cli.model import named_model
from kit.errors import KitError

if TYPE_CHECKING:
    from kit.evaluation.report import Report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_task(parser, several_lms=True)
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
    from kit import context
    from kit.evaluation.comparison_table import ComparisonTable
    from kit.evaluation.evaluate import Interrupted

    task = options.task(args)
    program, metric = options.program(args, task), options.required(task, "metric")
    rows = options.limited(options.required(task, args.split), args.limit)
    models, budget = _models(args), options.budget(args)
    files = {name: _files(args, name and f"{number}-{name}") for number, name in enumerate(models, 1)}
    reports: dict[str, Report] = {}
    kit.track()
    with (
        options.fleet(args, task),
        context.using(needs_seconds=True, lm_yields=False) if len(models) > 1 else nullcontext(),
    ):
        for name, lm in models.items():
            report = reports[name] = kit.evaluate(
                program,
                metric,
                rows,
                lm=lm,
                trials=args.trials,
                workers=args.workers,
                budget=budget,
                checks=task.checks,
                group_by=task.group_by,
                keep_calls=bool(args.export_chats),
                name=(args.name or f"eval {options.task_name(args)}") + (name and f": {name}"),
            )
            if len(models) == 1:
                output.show(report, report.to_dict())
            for method, path in files[name].items():
                getattr(report, method)(path)
            if isinstance(report.stopped, Interrupted):
                break
    if len(models) > 1:
        table = ComparisonTable.of(reports.items())
        stops = [f"{name} stopped: {each.stopped}" for name, each in reports.items() if not each.complete]
        output.show("\n".join([str(table), *stops]), table.to_dict())
    if isinstance(report.stopped, Interrupted):
        return output.INTERRUPTED
    return 0 if all(each.complete and each.errors < len(rows) * args.trials for each in reports.values()) else 1


def _models(args: argparse.Namespace) -> dict[str, Any]:
    """The models to compare, by name. With one or none, the command's own answers."""
    given = vars(args).get("lms", [])
    if len(given) < 2:
        return {"": None}
    if len(set(given)) < len(given):
        raise KitError("--lm names the same model twice. To see how much its score varies, use --trials.")
    if any(args.price or ()):
        raise KitError(
            "One --price cannot fit several models. Call kit.models.prices.set_price for each in the script."
        )
    made = [named_model(args, name) for name in given]
    names = [lm.model for lm in made]
    return dict(zip(names if len(set(names)) == len(names) else given, made, strict=True))


def _files(args: argparse.Namespace, model: str) -> dict[str, Path]:
    """The files to write, by the report's method. One of several models puts its name in theirs."""
    from kit.evaluation.export import writable
    from kit.files import check_writable

    tag = model and "." + re.sub(r"[^\w.]+", "-", model)
    own = {"save": args.save, "export": args.export, "export_chats": args.export_chats}
    for path in filter(None, (*own.values(), args.append_failures)):
        check_writable(path)
    for path in filter(None, (args.export, args.append_failures)):
        writable(path)
    files = {method: Path(path).with_stem(Path(path).stem + tag) for method, path in own.items() if path}
    return files | ({"append_regressions": Path(args.append_failures)} if args.append_failures else {})
