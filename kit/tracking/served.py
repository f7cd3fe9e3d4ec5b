"""A tuned graph as MLflow loads and serves it. Logged models import this module by name."""

import json
import os
import uuid
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import dspy
from langgraph.checkpoint.memory import InMemorySaver
from mlflow.pyfunc import PythonModel

import kit
from kit.context import current, using
from kit.errors import KitError, halts_as_errors
from kit.models.factory import describe
from kit.private.dspy.providers import engine_of
from kit.private.langgraph.graphs import needs_event_loop
from kit.runtime.checkpoints import serializer
from kit.runtime.loop import wait_for_users
from kit.sources import defined_in
from kit.tracking.requests import request_rows
from kit.tracking.text import to_json
from kit.values import plain

FORMAT = 2


class _Serving:
    """Apart from `PythonModel`, and with `model_input` untyped, because MLflow wants a list and would refuse a dict."""

    def load_context(self, context: Any) -> None:
        settings = context.model_config
        if settings["format"] > FORMAT:
            raise KitError(f"This model has format {settings['format']}, newer than {FORMAT}. Upgrade the kit.")
        program = Path(context.artifacts["program"])
        source = program.parent.parent.joinpath("code", *settings["module"].split(".")).with_suffix(".py")
        found = defined_in(source, settings["variable"])
        own = found.lm if isinstance(found, kit.Task) else None
        lm = kit.lm(named) if (named := settings["lm"] or own) else None
        if lm and lm.model == settings.get("tested_model"):
            lm = kit.lm(named, **settings["lm_settings"])
        self.lm = lm
        self._everywhere = settings.get("lm_everywhere", False)
        self._yields = settings.get("lm_yields", False)
        self.graph = load_tuned(found, program, self.lm)

    def predict(self, context: Any, model_input, params: Any = None) -> Any:  # type: ignore[no-untyped-def]
        """The final state for a mapping, or a list of them for a list or data frame."""
        rows = request_rows(model_input, self.graph)
        return [self._run(row) for row in rows] if isinstance(rows, list) else self._run(rows)

    def _run(self, inputs: Any) -> Any:
        # Tools that act once, and pauses, need a checkpointer.
        graph = self.graph.copy({"checkpointer": self.graph.checkpointer or InMemorySaver(serde=serializer())})
        config = {"configurable": {"thread_id": uuid.uuid4().hex}}
        everywhere = using(lm=self.lm, lm_yields=self._yields) if self.lm and self._everywhere else nullcontext()
        with dspy.context(lm=self.lm or dspy.settings.lm), everywhere, halts_as_errors():
            if needs_event_loop(graph):
                state = wait_for_users(graph.ainvoke(inputs, config))
            else:
                state = graph.invoke(inputs, config)
        return json.loads(to_json(state))


class TunedGraph(_Serving, PythonModel):
    """`predict` runs each row on a new thread. `graph` is the tuned graph itself, for streams, threads and pauses."""


def load_tuned(found: Any, program: str | os.PathLike[str], lm: dspy.BaseLM | None) -> Any:
    with dspy.context(lm=lm or dspy.settings.lm):  # The program may give this model to a call site.
        task = found if isinstance(found, kit.Task) else kit.Task(graph=found)
        return kit.load(Path(program), task.graph, models=task.offered_models, embedder=task.embedder).graph


def model_settings(lm: Any) -> dict[str, Any]:
    """What `load_context` needs to rebuild the model as it is in use here. Keys and headers stay behind."""
    chosen, default = current().lm, dspy.settings.lm
    tested = chosen or default
    if lm is not None and not isinstance(lm, str):
        tested, engine = lm, engine_of(lm)
        if hasattr(engine, "source"):
            lm = f"local:{engine.source}"
        elif type(lm) is dspy.LM and isinstance(engine, str):
            lm = lm.model
        else:
            raise KitError("A name cannot rebuild this model. Make it in the graph's file, and leave `lm` out.")
    if not isinstance(tested, dspy.BaseLM):
        return {"lm": lm, "lm_everywhere": True}
    shown = describe(tested).keys() & tested.kwargs.keys()
    settings = {name: plain(tested.kwargs[name]) for name in sorted(shown)}
    # DSPy's default model answers only the calls that have none of their own.
    is_default = not chosen and default is not None and lm is not None and default.model == lm.partition("@")[0]
    where = {"lm_everywhere": not is_default, "lm_yields": current().lm_yields}
    return {"lm": lm, **where, "tested_model": tested.model, "lm_settings": settings}
