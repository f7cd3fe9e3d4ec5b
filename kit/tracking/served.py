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
from kit.errors import KitError, halts_as_errors
from kit.private.langgraph.graphs import needs_event_loop
from kit.runtime.checkpoints import serializer
from kit.runtime.loop import wait_for_users
from kit.sources import defined_in
from kit.tracking.text import to_json

FORMAT = 1


class _Serving:
    """Apart from `PythonModel`, and with `model_input` untyped, because MLflow wants a list and would refuse a dict."""

    def load_context(self, context: Any) -> None:
        settings = context.model_config
        if settings["format"] > FORMAT:
            raise KitError(f"This model has format {settings['format']}, newer than {FORMAT}. Upgrade the kit.")
        program = Path(context.artifacts["program"])
        source = program.parent.parent.joinpath("code", *settings["module"].split(".")).with_suffix(".py")
        self.graph = load_tuned(source, settings["variable"], program)
        self.lm = kit.lm(settings["lm"]) if settings["lm"] else None

    def predict(self, context: Any, model_input, params: Any = None) -> Any:  # type: ignore[no-untyped-def]
        """The final state for a mapping, or a list of them for a list or data frame."""
        if hasattr(model_input, "to_dict"):
            model_input = model_input.to_dict("records")
        if isinstance(model_input, list):
            return [self._run(row) for row in model_input]
        return self._run(model_input)

    def _run(self, inputs: Any) -> Any:
        # Tools that act once, and pauses, need a checkpointer.
        graph = self.graph.copy({"checkpointer": self.graph.checkpointer or InMemorySaver(serde=serializer())})
        config = {"configurable": {"thread_id": uuid.uuid4().hex}}
        with dspy.context(lm=self.lm) if self.lm else nullcontext(), halts_as_errors():
            if needs_event_loop(graph):
                state = wait_for_users(graph.ainvoke(inputs, config))
            else:
                state = graph.invoke(inputs, config)
        return json.loads(to_json(state))


class TunedGraph(_Serving, PythonModel):
    """`predict` runs each row on a new thread. `graph` is the tuned graph itself, for streams, threads and pauses."""


def load_tuned(source: Path, variable: str, program: str | os.PathLike[str]) -> Any:
    found = defined_in(source, variable)
    return kit.load(Path(program), found.graph if isinstance(found, kit.Task) else found).graph
