"""The options that mean the same in every command."""

import argparse
import copy
import json
import random
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kit.cli.model import use_model
from kit.errors import KitError
from kit.evaluation.task import SPLITS as SPLITS
from kit.evaluation.task import Task
from kit.sources import split_target

if TYPE_CHECKING:
    from kit.evaluation.program import GraphProgram
    from kit.models.budget import Budget
    from kit.temporal import Fleet

PROGRAM_HELP = "a saved program: its file, the id of the run that compiled it, or NAME@ALIAS"


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 1")
    return int(text)


def amount(text: str) -> float:
    if not 0 <= float(text) < float("inf"):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of 0 or more")
    return float(text)


def value(text: str) -> Any:
    """JSON if it is, else the text itself."""
    try:
        return json.loads(text)
    except ValueError:
        return text


def names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def stand_ins(text: str) -> list[tuple[str, Any]]:
    if isinstance(whole := value(text), dict):
        return list(whole.items())
    name, equals, answer = text.partition("=")
    if not (equals and name.strip()) or text.lstrip().startswith("{"):
        raise argparse.ArgumentTypeError(f"{text!r} is neither NAME=VALUE nor a JSON object")
    return [(name.strip(), value(answer))]


def cap(text: str) -> tuple[str, float]:
    model, _, number = text.rpartition("=")
    if not amount(number):
        raise argparse.ArgumentTypeError(f"{number!r} is not a number above 0")
    return model.strip(), float(number)


class _Lm(argparse.Action):
    """`lm` is the first, and `lms` all of them. `const` says whether the command takes several."""

    def __call__(self, parser: Any, args: argparse.Namespace, value: Any, flag: str | None = None) -> None:
        if args.lm and not self.const:
            parser.error("--lm takes one model here. `kit eval` compares several, and `kit compile` takes --models.")
        args.lm, args.lms = args.lm or value, [*vars(args).get("lms", ()), value]


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object, and progress on standard error")


def add_task(parser: argparse.ArgumentParser, needs_program: bool = False, several_lms: bool = False) -> None:
    """TASK, the model, `--program` and `--json`."""
    parser.add_argument("task", metavar="TASK", help="an eval script that defines `task`, or FILE.py:graph")
    parser.add_argument("--program", required=needs_program, help=PROGRAM_HELP)
    add_model(parser, several_lms)
    add_json(parser)


def add_model(parser: argparse.ArgumentParser, several_lms: bool = False) -> None:
    group = parser.add_argument_group("model")
    forms = "local, local:HUB_ID, local:FILE.gguf or PROVIDER/NAME" + "; repeat it to compare models" * several_lms
    group.add_argument("--lm", action=_Lm, const=several_lms, metavar="MODEL", help=forms)
    group.add_argument(
        "--models", type=names, action="extend", metavar="MODEL,...", help="models that a program may give a call site"
    )
    group.add_argument("--base-url", metavar="URL", help="the address of an OpenAI-compatible server")
    group.add_argument("--temperature", type=amount, metavar="T")
    group.add_argument("--price", type=amount, nargs=2, metavar=("IN", "OUT"), help="dollars per million tokens")
    for flag, what in (("--rpm", "requests"), ("--tpm", "tokens")):
        group.add_argument(flag, type=cap, action="append", metavar="[MODEL=]N", help=f"the most {what} a minute")


def add_data(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("data and metric (these replace an eval script's own)")
    for split in SPLITS:
        group.add_argument(f"--{split}", metavar="FILE", help=f"the {split} rows")
    group.add_argument("--data", metavar="FILE", help="rows to cut into the splits that are not given")
    group.add_argument("--from-traces", action="store_true", help="take those rows from production traces")
    group.add_argument("--inputs", metavar="COLUMN,...", help="the columns that the graph receives")
    group.add_argument(
        "--metric",
        help="exact:FIELD, f1:FIELD, numeric:FIELD (each may end in =COLUMN), tool_calls:COLUMN or FILE.py:NAME",
    )
    group.add_argument(
        "--on-interrupt", type=value, metavar="ANSWER", help="the answer to every pause, as JSON or text"
    )
    add_group_by(group)
    group.add_argument("--user", help="make each row a conversation: COLUMN, simulated[:MODEL] or FILE.py:NAME")
    group.add_argument("--max-turns", type=count, metavar="N", help="the most turns that the user takes")
    group.add_argument("--keep-personal-data", action="store_true", help="leave addresses, cards and keys in demos")
    group.add_argument(
        "--embedder", help="for nearest demos: local, multilingual, lexical, local:MODEL or openai/MODEL"
    )
    add_traces(parser)
    add_tools(parser)


def add_traces(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("production traces")
    group.add_argument("--label", type=names, metavar="COLUMN[=KEY],...", help="default: what the metric reads")
    add_trace_search(group)


def add_trace_search(group: Any) -> None:
    group.add_argument("--filter", metavar="SEARCH", help="an MLflow search, such as \"tags.plan = 'pro'\"")
    group.add_argument("--thumb", metavar="NAME", help="the feedback that is the thumb")
    group.add_argument("--experiment", metavar="NAME", help="default: the active one")


def trace_options(args: argparse.Namespace) -> dict[str, Any]:
    """Those of `examples_from_traces` that were given."""
    pairs = (name.partition("=") for name in args.label or ())
    given: dict[str, Any] = {"label": {column.rpartition(".")[2]: key or column for column, _, key in pairs}}
    given |= {name: getattr(args, name) for name in ("filter", "thumb", "experiment")}
    return {name: option for name, option in (given | {"inputs": names(args.inputs or "")}).items() if option}


def add_group_by(parser: Any) -> None:
    parser.add_argument("--group-by", type=names, metavar="COLUMN,...", help="break scores down by these columns")


def add_tools(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("tools (these add to an eval script's own)")
    many: dict[str, Any] = {"action": "extend", "default": []}
    group.add_argument("--real-tools", type=names, metavar="NAME,...", help="tools that may really run", **many)
    group.add_argument(
        "--stand-ins", type=stand_ins, metavar="NAME=VALUE", help="a tool's answer, as JSON or text; repeat it", **many
    )
    group.add_argument("--allow-effects", action="store_true", help="really run every tool that has no stand-in")
    group.add_argument("--row-timeout", type=amount, metavar="SECONDS", help="count a slower row as failed")


def add_budget(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("limits")
    group.add_argument("--workers", type=count, metavar="N", help="rows to run at once")
    for name, kind in (("calls", count), ("tokens", count), ("dollars", amount), ("seconds", amount)):
        group.add_argument(f"--max-{name}", type=kind, metavar="N", help=f"stop at this many {name}")


def add_temporal(parser: argparse.ArgumentParser, required: bool = False) -> None:
    parser.add_argument("--temporal", metavar="ADDRESS", required=required, help="a Temporal server, as HOST:PORT")


def shared_with_workers(args: argparse.Namespace) -> dict[str, Any]:
    """The options that change a score and that a worker must be given too."""
    shared = {"--metric": args.metric, "--on-interrupt": args.on_interrupt, "--user": args.user}
    return shared | ({"--stand-ins": dict(args.stand_ins)} if args.stand_ins else {})


def fleet(args: argparse.Namespace, loaded: Task) -> AbstractContextManager[Fleet | None]:
    """A block whose rows run on the workers, if `--temporal` was given."""
    if args.temporal is None:
        return nullcontext()
    from kit.temporal import Fleet

    # The same job is resumed whatever its budget, workers or output files.
    job = [vars(args).get(name) for name in ("command", "split", "program", "optimizer", "seed")]
    return Fleet(args.temporal, args.task, loaded, name=repr(job), options=shared_with_workers(args))


def budget(args: argparse.Namespace) -> Budget | None:
    from kit.models.budget import Budget

    caps = {name: getattr(args, f"max_{name}", None) for name in ("calls", "tokens", "dollars", "seconds")}
    return Budget(**caps) if any(cap is not None for cap in caps.values()) else None


def task(args: argparse.Namespace) -> Task:
    """The task with the command's options applied. Its model answers for the rest of the command."""
    from kit.evaluation.scripts import load_task

    loaded = load_task(args.task)
    use_model(args, loaded)
    if hasattr(args, "real_tools"):
        _apply_tools(args, loaded)
    if hasattr(args, "inputs"):
        _apply_data(args, loaded)
    return loaded


def task_name(args: argparse.Namespace) -> str:
    return Path(split_target(args.task)[0]).stem


def program(args: argparse.Namespace, loaded: Task) -> GraphProgram:
    """The task's graph as a program, with the prompts of `--program` if given."""
    from kit.evaluation.program import as_program

    untuned = as_program(loaded.graph, **loaded.options)
    return untuned.load(args.program, loaded.offered_models) if args.program else untuned


def required(loaded: Task, name: str) -> Any:
    """The task's metric or one of its splits."""
    found = loaded.metric if name == "metric" else loaded.split(name)
    if found is None:
        raise KitError(f"The task has no {name}. Give --{name}, or set `{name}` in the script's kit.Task.")
    return found


def limited(rows: list[Any], limit: int | None) -> list[Any]:
    """A fixed sample in the file's order. The first rows would not do: many files are sorted by label."""
    order = random.Random(0).sample(range(len(rows)), len(rows))
    return [rows[index] for index in sorted(order[:limit])]


def _apply_tools(args: argparse.Namespace, loaded: Task) -> None:
    from kit.runtime.tools.guard import check_declarations

    given = dict(args.stand_ins)
    check_declarations(loaded.real_tools or (), loaded.stand_ins or {})
    check_declarations(args.real_tools, given)
    loaded.real_tools = sorted({*(loaded.real_tools or ()), *args.real_tools} - given.keys())
    kept = {name: answer for name, answer in (loaded.stand_ins or {}).items() if name not in args.real_tools}
    loaded.stand_ins = kept | given
    loaded.allow_effects = loaded.allow_effects or args.allow_effects
    if args.row_timeout is not None:
        loaded.row_timeout = args.row_timeout


def _apply_data(args: argparse.Namespace, loaded: Task) -> None:
    from kit.evaluation.data import examples
    from kit.evaluation.scripts import load_metric, load_user

    loaded.keep_personal_data = loaded.keep_personal_data or args.keep_personal_data
    loaded.embedder = args.embedder or loaded.embedder
    if args.group_by is not None:
        loaded.group_by = args.group_by
    if args.metric:
        loaded.metric = load_metric(args.metric)
    loaded.user = load_user(args.user) if args.user else loaded.user
    loaded.max_turns = args.max_turns or loaded.max_turns
    if args.on_interrupt is not None:
        loaded.on_interrupt = lambda request: args.on_interrupt
    files = {split: path for split in (*SPLITS, "data") if (path := getattr(args, split))}
    inputs = names(args.inputs) if args.inputs else None
    if files and inputs is None:
        # Of a copy, since a task that cuts its own splits must do so after the files are in place.
        own = next(filter(None, map(copy.copy(loaded).split, SPLITS)), None)
        if own is None:
            raise KitError("Say which columns the graph receives, such as --inputs question.")
        inputs = list(own[0].inputs().keys())
    own_options = loaded.from_traces if isinstance(loaded.from_traces, Mapping) else {}
    if args.from_traces or args.data:
        loaded.train = loaded.val = loaded.test = loaded.data = None
        loaded.from_traces = args.from_traces
    if loaded.from_traces:
        loaded.from_traces = {**own_options, **trace_options(args)} or True
    elif unused := trace_options(args).keys() - {"inputs"}:
        raise KitError(f"--{min(unused)} is for production traces. Add --from-traces.")
    for split, path in files.items():
        setattr(loaded, split, examples(path, inputs=inputs or ()))
