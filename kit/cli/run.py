"""`kit run`"""

import argparse
import logging
import warnings
from collections.abc import Callable, Iterable
from contextlib import nullcontext, suppress
from typing import TYPE_CHECKING, Any

from kit.cli import options, output, threads_output
from kit.errors import KitError

if TYPE_CHECKING:
    from kit.evaluation.task import Task
    from kit.runtime.threads import Thread, Threads

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_graph(parser)
    add_settings(parser, "--input", "an input of the graph", short="-i")
    parser.add_argument(
        "--thread", metavar="ID", help="the thread to start, or to give another turn (default: a new one)"
    )
    options.add_budget(parser)


def run(args: argparse.Namespace) -> int:
    from kit.runtime.threads import new_id

    threads = open_threads(args, options.task(args))
    if not args.input:
        raise KitError("Give the graph its input, such as --input question='Why?'. To go on with a thread, resume it.")
    inputs = state_settings(args.input, threads)
    args.thread = args.thread or new_id()
    return advance(args, threads, lambda: threads.run(inputs, args.thread))


def add_graph(parser: argparse.ArgumentParser) -> None:
    options.add_task(parser)
    add_database(parser)
    add_settings(parser, "--context", "a value of the run's context")


def add_database(parser: argparse.ArgumentParser) -> None:
    help = "a SQLite file or postgresql:// URL (default: the graph's checkpointer, or .kit/threads.db)"
    parser.add_argument("--db", metavar="PATH", help=help)


def add_settings(parser: argparse.ArgumentParser, flag: str, what: str, short: str | None = None) -> None:
    help = f"{what}, as JSON or text; repeat it, or give one JSON object"
    parser.add_argument(flag, *filter(None, [short]), action="append", default=[], metavar="KEY=VALUE", help=help)


def settings(given: list[str], text_keys: Iterable[str] = ()) -> dict[str, Any]:
    """The values of `text_keys` stay text even when they read as JSON, as the order number 42 does."""
    values: dict[str, Any] = {}
    for setting in given:
        key, equals, text = setting.partition("=")
        if isinstance(whole := options.value(setting), dict):
            values |= whole
        elif equals and not key.lstrip().startswith("{"):
            values[key.strip()] = text if key.strip() in text_keys else options.value(text)
        else:
            raise KitError(f"{setting!r} is neither KEY=VALUE nor a JSON object. Write, for example, question='Why?'.")
    return values


def state_settings(given: list[str], threads: Threads) -> dict[str, Any]:
    from kit.runtime.threads import text_keys

    return settings(given, text_keys(threads.graph))


def open_threads(args: argparse.Namespace, task: Task) -> Threads:
    from langgraph.pregel import Pregel

    from kit.runtime.threads import Threads, text_fields

    program = options.program(args, task)
    graph = program.graph if args.program or program.sites else program.source
    graph = task.graph if isinstance(task.graph, Pregel) and not args.program else graph
    args.runs_tuned = "kit_program" in (graph.config or {}).get("metadata", {})
    context = settings(args.context, text_fields(graph.context_schema)) or task.context
    if callable(context):
        context = None  # It makes a context for a row of the evaluation data, and a live thread has no row.
    return Threads(graph, args.db, config=task.config, context=context)


def advance(args: argparse.Namespace, threads: Threads, step: Callable[[], Thread]) -> int:
    """Take a step that runs the graph, showing its stream and then where the thread stands."""
    import kit
    from kit.models.failures import classify
    from kit.models.retries import describe
    from kit.runtime.checkpoints import ProgramChanged

    kit.track()
    threads.watch = stream = threads_output.Stream(args.json)

    def warn(message: Any, *_: Any, **__: Any) -> None:
        stream.end_line()
        logger.warning("%s", message)

    with warnings.catch_warnings(), options.budget(args) or nullcontext():
        warnings.simplefilter("always", ProgramChanged)
        warnings.showwarning = warn
        try:
            thread = step()
        except KeyboardInterrupt:
            output.fail(f"Interrupted. To go on: {threads_output.command(args, 'resume', args.thread)}")
            return output.INTERRUPTED
        except BaseException as error:
            with suppress(KitError):
                if (left := threads.get(args.thread)).status in ("failed", "stopped") and not left.waiting:
                    logger.warning(
                        "Once the cause is mended, go on with: %s", threads_output.command(args, "resume", args.thread)
                    )
            if isinstance(error, Exception) and not isinstance(error, KitError) and classify(error) != "row":
                mend = "Check the model's name, address and key."
                raise KitError(f"The model call failed: {describe(error)}\n{mend}") from error
            raise
        finally:
            stream.end_line()
    threads_output.show_thread(args, thread)
    refused = any(asked.kind == "approval" and "problem" in asked.value for asked in thread.waiting)
    return 1 if refused else 0
