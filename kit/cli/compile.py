"""`kit compile`"""

import argparse
import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kit.cli import options, output
from kit.evaluation.task import Task
from kit.sources import split_target

if TYPE_CHECKING:
    from kit.evaluation.report import Report

OPTIMIZERS = ("race", "labeled", "bootstrap", "random-search", "mipro", "gepa", "simba", "finetune")


class _Estimated(Exception):
    """Ends a compile once its estimate is known."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_task(parser)
    parser.add_argument("--optimizer", choices=OPTIMIZERS, help="default: the task's, or race")
    parser.add_argument("--goal", choices=("score", "cost"), help="seek the best score (default) or the least cost")
    parser.add_argument("--tolerance", type=options.amount, help="the loss that --goal cost may take (default: 0.02)")
    parser.add_argument("--point", type=int, metavar="N", help="test and save this point of the frontier instead")
    parser.add_argument("--out", metavar="FILE.json", help="where to save the program (default: tuned/NAME.json)")
    parser.add_argument("--teacher-lm", metavar="MODEL", help="a stronger model, to bootstrap demos")
    parser.add_argument("--reflection-lm", metavar="MODEL", help="a model to write instructions")
    parser.add_argument("--threshold", type=options.amount, help="the least score of a run that becomes a demo")
    parser.add_argument(
        "--protect", action="append", metavar="[COLUMN=]VALUE", help="a group that must not get worse; repeat it"
    )
    parser.add_argument(
        "--space", type=_values, action="append", metavar="OPTION=A,B", help="values to race for the graph; repeat it"
    )
    parser.add_argument("--limit", type=options.count, metavar="N", help="use at most N rows of each split")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--estimate", action="store_true", help="run a few rows, print the estimate and stop")
    parser.add_argument("--log-model", action="store_true", help="also log the tuned graph as an MLflow model")
    options.add_data(parser)
    options.add_budget(parser)
    options.add_temporal(parser)


def run(args: argparse.Namespace) -> int:
    import kit
    from kit import context, progress
    from kit.cli.compile_saving import Previous, decide
    from kit.evaluation.evaluate import Interrupted
    from kit.files import check_writable

    task, name = options.task(args), options.task_name(args)
    if args.space:
        task = dataclasses.replace(task, space={**(task.space or {}), **dict(args.space)})
    program, metric = options.program(args, task), options.required(task, "metric")
    options.required(task, "train")
    splits: dict[str, Any] = {
        split: options.limited(rows, args.limit) for split in options.SPLITS if (rows := task.split(split))
    }
    out = Path(args.out or f"tuned/{name}.json")
    check_writable(out)
    budget = options.budget(args)
    chosen: dict[str, Any] = {
        key: kit.lm(model) for key in ("teacher_lm", "reflection_lm") if (model := vars(args)[key])
    }
    if args.threshold is not None:
        chosen["threshold"] = args.threshold
    goal = args.goal or task.goal
    tolerance = task.tolerance if args.tolerance is None and goal == "cost" else args.tolerance
    chosen |= {"models": task.models, "goal": goal, "tolerance": tolerance, "point": args.point}
    context.enter(lm_yields=bool(task.models))
    previous = Previous(out, "test" if "test" in splits else "val") if out.exists() else None

    def before_search(estimate: Any) -> None:
        """The saved program is scored now, so that the search cannot spend its share of the budget."""
        progress.say(str(estimate))
        if previous:
            with_saved = argparse.Namespace(**vars(args) | {"program": str(out)})
            previous.measure(lambda: options.program(with_saved, task), lambda old: score(old, "saved"))

    def score(subject: Any, label: str, **limits: Any) -> Report:
        rows = _deciding_rows(splits, args.seed, program)
        report = kit.evaluate(subject, metric, rows, workers=workers, name=f"compile {name}: {label}", **limits)
        if isinstance(report.stopped, Interrupted):
            raise KeyboardInterrupt
        return report

    if not args.estimate:
        kit.track()
    try:
        with options.fleet(args, task) as fleet:
            workers = args.workers or (fleet.workers_under(budget) if fleet else None)
            result = kit.compile(
                program,
                metric,
                **splits,
                optimizer=args.optimizer or task.optimizer,
                workers=workers,
                budget=budget,
                checks=task.checks,
                group_by=task.group_by,
                protect=args.protect or task.protect,
                space=task.space,
                seed=args.seed,
                name=f"compile {name}",
                on_estimate=_stop_at if args.estimate else before_search,
                **chosen,
            )
            if previous and previous.report:
                previous.new_report = result.after or score(result.program, "new", budget=budget)
            if fleet and (result.stopped or not result.complete):
                fleet.leave_unfinished()
    except _Estimated:
        return 0
    decision, saved = decide(result, previous), {}
    if decision.save:
        if previous and (previous.problem or args.point is not None):
            previous.back_up()
        result.program.save(out)
        saved["program"] = str(out)
        if args.log_model:
            saved["model"] = _log_model(args, task, out, result.run_id)
        ending = f"Saved {' and '.join(saved.values())}."
    else:
        ending = f"{f'Kept {out} as it was' if previous else 'Saved nothing'}, because {decision.reason}."
    text = "\n\n".join(str(part) for part in (result, previous, ending) if part)
    outcome = {"program": None, "not_saved": decision.reason or None, "previous": previous and previous.to_dict()}
    output.show(text, result.to_dict() | outcome | saved)
    return 1 if decision.failed or not result.complete or (result.stopped and not result.changed) else 0


def _values(text: str) -> tuple[str, list[Any]]:
    name, _, given = (part.strip() for part in text.partition("="))
    if not (name and given):
        raise argparse.ArgumentTypeError(f"{text!r} is not OPTION=A,B")
    if isinstance(whole := options.value(given), list):
        return name, whole
    python = {"True": True, "False": False, "None": None}
    return name, [python.get(each, options.value(each)) for each in options.names(given)]


def _deciding_rows(splits: dict[str, Any], seed: int, program: Any) -> list[Any]:
    from kit.optimize.splits import separate

    if given := splits.get("test") or splits.get("val"):
        return given
    return separate(splits["train"], None, None, cut_val=True, seed=seed, program=program).val


def _log_model(args: argparse.Namespace, task: Task, program: Path, run_id: str | None) -> str:
    from kit.tracking import log_model

    file, variable = split_target(args.task)
    model = args.lm or (task.lm if isinstance(task.lm, str) else None)
    model = f"{model}@{args.base_url}" if model and args.base_url else model
    return log_model(f"{file}:{variable or 'task'}", program, lm=model, run_id=run_id)


def _stop_at(estimate: Any) -> None:
    output.show(estimate, {"estimate": estimate.to_dict()})
    raise _Estimated
