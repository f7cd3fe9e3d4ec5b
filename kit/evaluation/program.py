"""A LangGraph graph as a DSPy program. What runs rows is imported on first use, since serving needs none of it."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import dspy
from langchain_core.runnables import Runnable
from langgraph.pregel import Pregel

from kit import context
from kit.bridge.program import Program
from kit.bridge.saved import SavedProgram, is_in_mlflow
from kit.errors import Halt, KitError


class GraphProgram(Program):
    """Runs a graph with this program's prompts in place of its own. Neither the graph nor its objects are changed.

    Options: `on_interrupt(request)` answers a pause. `config` and `context` go to every run; `context` may be a
    function of the row's inputs. `max_steps` and `row_timeout` cap a row. `real_tools` may really run, `stand_ins`
    answer for others, and `allow_effects` lets all run. `keep_personal_data` leaves demos as they are. With `user`,
    a row is a conversation of at most `max_turns`. `embedder` finds the nearest demos.
    """

    _loaded: tuple[str, str] | None = None  # The fingerprint of what was loaded, and where it came from.

    @property
    def graph(self) -> Pregel:
        """The graph with the tunings that the program has now. Its traces say which program that is."""
        graph = super().graph
        metadata = (graph.config or {})["metadata"]
        metadata.pop("kit_program_source", None)
        if self._loaded and self._loaded[0] == metadata["kit_program"]:
            metadata["kit_program_source"] = self._loaded[1]
        return graph

    def _read(self, path: str | Path) -> SavedProgram:
        if is_in_mlflow(path):
            from kit.tracking.registry import read_program

            saved, source, _ = read_program(str(path))
        else:
            saved, source = super()._read(path), Path(path).name
        self._loaded = saved.fingerprint(), source
        return saved

    def discover(self, examples: Iterable[dspy.Example], *, workers: int = 8) -> Self:
        """Run the examples, and take on every call site that they or any earlier call reached."""
        from kit.evaluation.discovery import discover

        with _halts_as_errors_unless_caught():
            discover(self, list(examples), workers)
        return self

    def trained_files(self) -> list[Path]:
        """The weights of the local models that were trained for it."""
        return sorted({file for lm in self.binding().models.values() if (file := getattr(lm, "trained_file", None))})

    def save(self, path: str | Path) -> None:
        """Trained weights go beside it."""
        for file in self.trained_files():
            from kit.models.local.trained import copy_into

            copy_into(Path(path).parent, file)
        super().save(path)

    def reset_copy(self) -> Self:
        """Optimizers start from this, and would try their demos on another model than the one that will serve."""
        twin = super().reset_copy()
        for name, stand_in in twin.stand_ins.items():
            stand_in.lm = self.stand_ins[name].lm
        return twin

    def _hub_models(self, saved: SavedProgram) -> list[dspy.BaseLM]:
        named = (site.tuning.model.hub_id for site in saved.call_sites if site.tuning.model)
        return [as_lm(f"local:{hub_id}") for hub_id in dict.fromkeys(filter(None, named))]

    def _stored_models(self, saved: SavedProgram, path: str | Path) -> list[dspy.BaseLM]:
        if not saved.weights():
            return []
        from kit.tracking.weights import weights_of

        source = self._loaded[1] if self._loaded and is_in_mlflow(path) else path  # An alias may have moved since.
        return [as_lm(f"local:{file}") for file in weights_of(saved, source)]

    def embedder_named(self, name: str) -> Any:
        from kit.models.embedders import for_pool

        return for_pool(name, self.options.embedder)

    # Not through `dspy.Module`, whose usage tracker would take the place of those that the graph's modules start.
    def __call__(self, /, **inputs: Any) -> dspy.Prediction:
        return self.forward(**inputs)

    async def acall(self, /, **inputs: Any) -> dspy.Prediction:
        return await self.aforward(**inputs)

    def forward(self, /, **inputs: Any) -> dspy.Prediction:
        return self._prediction(inputs, awaited=False)

    async def aforward(self, /, **inputs: Any) -> dspy.Prediction:
        from kit.runtime.loop import on_this_loop

        return await on_this_loop(lambda: self._prediction(inputs, awaited=True))

    def _prediction(self, inputs: dict[str, Any], awaited: bool) -> dspy.Prediction:
        from kit.evaluation.log_rows import run_traced
        from kit.evaluation.run_row import run_row

        here = context.current()
        in_search = here.row_gate and not (here.row or here.placement)
        with _halts_as_errors_unless_caught():
            outcome = (
                run_traced(self, inputs, "search", awaited) if in_search else run_row(self, inputs, awaited=awaited)
            )
        if (trace := dspy.settings.trace) is not None:
            trace += outcome.trace()
            del trace[: max(0, len(trace) - dspy.settings.max_trace_size)]
        if outcome.error:
            raise outcome.error
        return outcome.prediction


def load(path: str | Path, graph: Any, *, models: Iterable[Any] = (), **options: Any) -> GraphProgram:
    """The program saved at `path`, for `graph`. `options` are those of `GraphProgram`.

    In place of a path, give the id of a compile's MLflow run, or an alias in the model registry ("NAME@ALIAS").
    `models` supplies those that the program names and that a name alone cannot rebuild.
    """
    return GraphProgram(graph, **options).load(path, as_lms(models))


def as_program(subject: Any, **options: Any) -> GraphProgram:
    """A program of the caller's own, from a graph, a DSPy module or a program."""
    return (subject if isinstance(subject, GraphProgram) else GraphProgram(subject)).with_options(**options)


def as_lm(model: Any) -> Any:
    """A DSPy model from anything that `kit.lm` takes. None stays None."""
    if model is None or isinstance(model, dspy.BaseLM):
        return model
    from kit.models.factory import lm

    return lm(model)


def as_lms(models: Iterable[Any] | None) -> list[dspy.BaseLM]:
    if isinstance(models, str | dspy.BaseLM | Runnable):
        raise KitError("`models` takes a list. Write `models=[model]` for one.")
    return [as_lm(model) for model in models or ()]


@contextmanager
def _halts_as_errors_unless_caught() -> Iterator[None]:
    """Outside an evaluation or a compile, nothing above would catch a `Halt` but a budget's own block."""
    try:
        yield
    except Halt as halt:
        here = context.current()
        if here.supervision or here.row or getattr(halt.error, "budget", None):
            raise
        raise halt.error from halt.error.__cause__
