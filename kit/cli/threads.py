"""`kit threads`"""

import argparse
import logging
from collections.abc import Callable
from contextlib import nullcontext
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING

from kit.cli import options, output
from kit.cli.run import add_database, add_graph, add_settings, advance, open_threads, settings, state_settings
from kit.cli.threads_output import show_replay, show_thread, table, when
from kit.errors import KitError
from kit.values import plain

if TYPE_CHECKING:
    from kit.runtime.checkpoints import Checkpointer
    from kit.runtime.threads import Threads

logger = logging.getLogger(__name__)

Verb = Callable[[argparse.Namespace, "Threads"], int]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    verbs = parser.add_subparsers(dest="verb", required=True, metavar="VERB")

    def verb(name: str, action: Verb, *, answers: bool = False) -> argparse.ArgumentParser:
        command = verbs.add_parser(name, help=action.__doc__, description=action.__doc__)
        command.set_defaults(run_verb=action)
        add_graph(command)
        command.add_argument("thread", metavar="THREAD", nargs="*" if name == "prune" else None)
        if answers:
            command.add_argument("--request", metavar="ID", help="answer only this request, as `show` names it")
            options.add_budget(command)
        return command

    _add_list(verbs.add_parser("list", help="list threads, latest first"))
    verb("show", _show).add_argument("--limit", type=options.count, default=20, metavar="N", help="steps of history")
    verb("approve", _approve, answers=True)
    verb("reject", _reject, answers=True).add_argument("--reason", metavar="TEXT", help="what to tell the model")
    edit = verb("edit", _edit, answers=True)
    add_settings(edit, "--set", "an argument of the waiting call")
    add_settings(edit, "--state", "an update of the state")
    resume = verb("resume", _resume, answers=True)
    resume.add_argument("--answer", metavar="VALUE", help="the answer to a pause, as JSON or text")
    outcome = verb("settle", _settle, answers=True).add_mutually_exclusive_group(required=True)
    outcome.add_argument("--result", metavar="VALUE", help="it happened, with this result (JSON or text)")
    outcome.add_argument("--retry", action="store_true", help="it did not happen: run it again")
    outcome.add_argument("--give-up", action="store_true", help="do not run it, and tell the model so")
    fork = verb("fork", _fork)
    fork.add_argument("--at", metavar="STEP", help="a step or checkpoint from `show` (default: the latest)")
    fork.add_argument("--name", metavar="ID", help="the new thread's id")
    _add_replay(verb("replay", _replay))
    prune = verb("prune", _prune)
    prune.add_argument(
        "--older-than", type=options.amount, metavar="DAYS", help="every thread idle this long; 0 is all"
    )
    extent = prune.add_mutually_exclusive_group()
    extent.add_argument("--keep", type=options.count, default=1, metavar="N", help="checkpoints to keep (default: 1)")
    extent.add_argument("--delete", action="store_true", help="delete the named threads, or old ones that are done")


def _add_list(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("task", metavar="TASK", nargs="?", help="needed only if its graph has its own checkpointer")
    parser.add_argument("--status", type=str.lower, choices=("running", "waiting", "failed", "stopped", "done"))
    parser.add_argument("--limit", type=options.count, default=50, metavar="N")
    add_database(parser)
    options.add_json(parser)


def _add_replay(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--at", metavar="STEP", help="a step or checkpoint (default: the start of the latest turn)")
    parser.add_argument("--trials", type=options.count, default=20, metavar="N", help="on each side (default: 20)")
    parser.add_argument("--action", metavar="KEY", help="count this key's final values, not the nodes and tools")
    parser.add_argument("--on-interrupt", type=options.value, metavar="ANSWER", help="answer pauses and go on")
    add_settings(parser, "--state", "the change: a value of the state")
    parser.add_argument("--instruction", metavar="NODE=TEXT", help="the change: a predictor's instruction")
    parser.add_argument("--with-lm", metavar="MODEL", help="the change: another model")
    options.add_tools(parser)
    options.add_budget(parser)


def run(args: argparse.Namespace) -> int:
    if args.verb == "list":
        return _list(args)
    args.loaded_task = options.task(args)
    return args.run_verb(args, open_threads(args, args.loaded_task))


def _saver(args: argparse.Namespace) -> Checkpointer:
    from kit.runtime.checkpoints import DEFAULT_PATH, checkpointer

    if args.db or not args.task:
        return checkpointer(args.db or DEFAULT_PATH)  # Without importing DSPy or the user's code.
    from kit.bridge.graph_builder import built
    from kit.evaluation.scripts import load_task
    from kit.runtime.threads import saver_for

    return saver_for(built(load_task(args.task).graph))


def _list(args: argparse.Namespace) -> int:
    saver = _saver(args)
    found = [thread for thread in saver.index.summaries() if args.status in (None, thread.status)]
    shown = found[: args.limit]
    rows = [(thread.id, thread.status, when(thread.updated), thread.program or "untuned") for thread in shown]
    more = f"\n{len(found) - len(shown):,} more; raise --limit to see them." if len(found) > len(shown) else ""
    none = f"No {args.status + ' ' if args.status else ''}threads in {saver.location}."
    text = table(("thread", "status", "updated", "program"), rows) + more if rows else none
    output.show(text, {"threads": plain(shown), "total": len(found)})
    return 0


def _show(args: argparse.Namespace, threads: Threads) -> int:
    """show a thread's state, what it waits for and its history"""
    show_thread(args, threads.get(args.thread), threads.history(args.thread, args.limit))
    if not threads.fits(args.thread):
        logger.warning("The thread has nodes or keys that this graph lacks, so part of it may not be shown.")
    return 0


def _approve(args: argparse.Namespace, threads: Threads) -> int:
    """approve what is waiting, and go on"""
    return advance(args, threads, lambda: threads.approve(args.thread, args.request))


def _reject(args: argparse.Namespace, threads: Threads) -> int:
    """reject what is waiting, and go on"""
    return advance(args, threads, lambda: threads.reject(args.thread, args.reason, args.request))


def _edit(args: argparse.Namespace, threads: Threads) -> int:
    """approve a call with other arguments, or change the state; then go on"""
    if bool(args.set) == bool(args.state):
        raise KitError("Give either --set ARG=VALUE, to edit the waiting call, or --state KEY=VALUE.")
    if args.state:
        return advance(args, threads, lambda: threads.update(args.thread, state_settings(args.state, threads)))
    changes = settings(args.set, threads.request(args.thread, args.request).text_arguments())
    return advance(args, threads, lambda: threads.edit(args.thread, changes, args.request))


def _resume(args: argparse.Namespace, threads: Threads) -> int:
    """go on after a crash or an error, or with the answer to a pause"""
    if args.answer is None:
        return advance(args, threads, lambda: threads.resume(args.thread))
    return advance(args, threads, lambda: threads.answer(args.thread, options.value(args.answer), args.request))


def _settle(args: argparse.Namespace, threads: Threads) -> int:
    """say what became of an effect that a crash left unknown, and go on"""
    answer = {"retry": True} if args.retry else False if args.give_up else {"result": options.value(args.result)}
    return advance(args, threads, lambda: threads.settle(args.thread, answer, args.request))


def _fork(args: argparse.Namespace, threads: Threads) -> int:
    """copy a checkpoint into a new thread"""
    show_thread(args, threads.fork(args.thread, args.at, args.name))
    return 0


def _replay(args: argparse.Namespace, threads: Threads) -> int:
    """rerun from a checkpoint, with and without one change, and compare the actions"""
    import kit
    from kit.evaluation.replay import replay

    name, equals, text = (args.instruction or "").partition("=")
    if args.instruction and not (equals and text):
        raise KitError("Write --instruction NODE='The new instruction'. `kit show` lists the predictors.")
    kit.track()
    with options.budget(args) or nullcontext():
        result = replay(
            threads,
            args.thread,
            args.at,
            trials=args.trials,
            state=state_settings(args.state, threads),
            instructions={name: text} if text else None,
            lm=args.with_lm,
            action=args.action,
            workers=args.workers,
            on_interrupt=None if args.on_interrupt is None else lambda request: args.on_interrupt,
            **args.loaded_task.tool_options,
        )
    show_replay(result)
    return 0


def _prune(args: argparse.Namespace, threads: Threads) -> int:
    """drop history, keeping what each thread needs to go on"""
    if bool(args.thread) == (args.older_than is not None):
        raise KitError("Name the threads to prune, or give --older-than DAYS (0 for all), but not both.")
    chosen, others = args.thread, list[str]()
    if not chosen:
        now, age = datetime.now(UTC), timedelta(days=min(args.older_than, timedelta.max.days))
        for thread in threads.list("done" if args.delete else None):
            if now - thread.updated >= age:
                (chosen if threads.owns(thread.id) else others).append(thread.id)
    pruned = threads.prune(chosen, delete=args.delete, keep=args.keep)
    running = sorted(set(chosen) - set(pruned))
    text = f"{'Deleted' if args.delete else 'Pruned'} {len(pruned):,} of {len(chosen):,} threads."
    text += f" Still running: {', '.join(running)}." if running else ""
    text += f" Left {len(others):,} that do not record this graph as theirs; name them to prune them." if others else ""
    output.show(text, {"pruned": pruned, "running": running, "of_other_graphs": others})
    return 0
