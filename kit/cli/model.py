"""Which model answers in a command, and which one judges."""

import argparse
from typing import Any

from kit import context
from kit.errors import Halt, KitError
from kit.evaluation.task import Task

WORKERS = 8


def use_model(args: argparse.Namespace, task: Task) -> None:
    """`--lm` answers at every call site. DSPy's default, which judges, stays the task's own."""
    import dspy

    from kit.models.factory import lm

    settings = _settings(args)
    _set_caps(args)
    if args.models:
        task.models = [named_model(args, name) for name in args.models]
    own = task.lm or dspy.settings.lm  # A script that configures DSPy itself has chosen its model.
    model = lm(args.lm or own or "local", **settings)
    dspy.configure(lm=lm(own) if args.lm and own else model)
    if not (args.lm or own or vars(args).get("temporal")) and "workers" in args:
        args.workers = args.workers or WORKERS  # The graph may never call the local model, which would suggest few.
    if args.lm:
        context.enter(lm=model, lm_yields=bool(args.models))
    elif settings:
        _refuse_chat_models(task, " and ".join(f"--{name.replace('_', '-')}" for name in settings))


def named_model(args: argparse.Namespace, name: str) -> Any:
    """One of several. A server's address is for those that have none, and one price is right for all only if free."""
    from kit.models.factory import lm

    settings = _settings(args)
    if name.partition(":")[0] == "local" or "@http" in name:
        settings.pop("base_url", None)
    if any(args.price or ()):
        del settings["price"]
    return lm(name, **settings)


def _settings(args: argparse.Namespace) -> dict[str, Any]:
    return {name: given for name in ("base_url", "temperature", "price") if (given := vars(args)[name]) is not None}


def _set_caps(args: argparse.Namespace) -> None:
    from kit.models.limits import EVERY_MODEL, set_limits

    for name in ("rpm", "tpm"):
        for model, most in vars(args)[name] or ():
            set_limits(model.partition("@http")[0] or EVERY_MODEL, **{name: most})


def _refuse_chat_models(task: Task, flags: str) -> None:
    from langchain_core.callbacks import BaseCallbackHandler
    from langchain_core.runnables.config import merge_configs

    class Refusal(BaseCallbackHandler):
        run_inline = raise_error = True

        def on_chat_model_start(self, *args: Any, **kwargs: Any) -> None:
            if context.current().sending is None:  # Otherwise it is DSPy's model, made from a chat model.
                mend = "Name the model with --lm, or set it where the graph makes its own."
                raise Halt(KitError(f"{flags} cannot change the LangChain model that this graph calls. {mend}"))

    task.config = merge_configs(task.config, {"callbacks": [Refusal()]})
