"""The `kit` command. Nothing here imports DSPy, LangGraph or MLflow, so help and usage errors are instant."""

import argparse
import gc
import logging
import os
import sys
import traceback
from collections.abc import Sequence
from importlib import import_module

from kit.cli import output
from kit.errors import KitError, halts_as_errors
from kit.redaction import redact

COMMANDS = {
    "init": "copy the example programs, graphs and evals into a project",
    "eval": "score a graph on a split",
    "compile": "tune a graph's prompts, test before and after, and save them",
    "compare": "compare two recorded runs, row by row",
    "show": "show a graph, its predictors and the exact prompts",
    "run": "run a durable thread",
    "threads": "list, show, answer, fork, replay and prune threads",
    "worker": "serve a task's rows and its graph from a Temporal server",
    "ui": "open the MLflow UI on this project's runs",
}


def parser() -> argparse.ArgumentParser:
    root = argparse.ArgumentParser(prog="kit", description="Tune, evaluate and run LangGraph graphs that use DSPy.")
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
        return main()
    finally:
        gc.freeze()


def main(argv: Sequence[str] | None = None) -> int:
    args = parser().parse_args(argv)
    os.environ.setdefault("LITELLM_LOCAL_MODEL_COST_MAP", "True")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    logging.getLogger("kit").addHandler(output.WARNINGS)
    with output.reserved_for_results(getattr(args, "json", False)):
        try:
            with halts_as_errors():
                return args.run_command(args)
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
    return 1
