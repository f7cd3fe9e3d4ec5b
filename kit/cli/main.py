"""The `kit` command. Nothing here imports DSPy, LangGraph or MLflow, so help and usage errors are instant."""

import argparse
import atexit
import gc
import logging
import os
import sys
import threading
import traceback
from collections.abc import Sequence
from importlib import import_module

from kit import context
from kit.cli import output
from kit.cli.tools import ask_about_tools
from kit.errors import KitError, halts_as_errors
from kit.redaction import redact

EXIT_WAIT_SECONDS = 3
COMMANDS = {
    "init": "copy the example programs, graphs and evals into a project",
    "eval": "score a graph on a split",
    "compile": "tune a graph's prompts, test before and after, and save them",
    "compare": "compare two recorded runs, row by row",
    "check": "fail if a saved program has drifted, scores lower or costs too much",
    "promote": "register a program, and point an alias at it",
    "rollback": "point an alias back at the program that it had before",
    "traces": "turn production traces into rows, and write them for review",
    "versions": "compare two programs on their users' thumbs in production",
    "show": "show a graph, its predictors and the exact prompts",
    "run": "run a durable thread",
    "threads": "list, show, answer, fork, replay and prune threads",
    "worker": "serve a task's rows and its graph from a Temporal server",
    "ui": "open the MLflow UI on this project's runs",
}


def parser() -> argparse.ArgumentParser:
    root = argparse.ArgumentParser(
        prog="kit", description="Tune, evaluate and run LangGraph graphs that call DSPy or LangChain."
    )
    commands = root.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        module = import_module(f"kit.cli.{name}")
        command = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        module.add_arguments(command)
        command.set_defaults(run_command=module.run)
    return root


def start() -> int:
    """`main` in a process of its own, where collecting the libraries' long-lived objects would take a fifth of it."""
    gc.set_threshold(50_000)
    try:
        code = main()
    finally:
        gc.freeze()
    if hasattr(parser().parse_args(), "row_timeout"):
        _exit_despite_hung_rows(code)
    return code


def _exit_despite_hung_rows(code: int) -> None:
    """Python waits for every pool's threads before it runs the exit handlers, and an abandoned row may never end."""
    joined = threading.Event()
    atexit.register(joined.set)

    def watch() -> None:
        if not joined.wait(EXIT_WAIT_SECONDS):
            atexit._run_exitfuncs()  # They write out the last traces.
            sys.stdout.flush()
            os._exit(code)

    threading.Thread(target=watch, daemon=True).start()


def main(argv: Sequence[str] | None = None) -> int:
    args = parser().parse_args(argv)
    os.environ.setdefault("LITELLM_LOCAL_MODEL_COST_MAP", "True")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    logging.getLogger("kit").addHandler(output.WARNINGS)
    with output.reserved_for_results(getattr(args, "json", False)):
        try:
            return _run(args)
        except SystemExit as stop:
            output.fail(f"The task's code called sys.exit({stop.code!r}) before the command was done.")
        except KitError as error:
            output.fail(str(error))
        except KeyboardInterrupt:
            output.fail("Interrupted. The same command carries on, and pays only for what is missing.")
            return output.INTERRUPTED
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), output.results().fileno())
        except Exception as error:
            print(redact(traceback.format_exc()), file=sys.stderr)
            output.fail(f"{type(error).__name__}: {error}")
        finally:
            _name_the_store(args)
    return 1


def _name_the_store(args: argparse.Namespace) -> None:
    if (tracking := sys.modules.get("kit.tracking")) and (tracking.is_tracking() or hasattr(args, "reads_store")):
        print(tracking.whereabouts(), file=sys.stderr)


def _run(args: argparse.Namespace) -> int:
    while True:
        try:
            with halts_as_errors(), context.using():
                return args.run_command(args)
        except KitError as error:
            if not ask_about_tools(error, args):
                raise
