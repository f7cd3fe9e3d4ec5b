"""Finding a graph's predictors by running rows through it."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import Any

import dspy

from kit.bridge.run import Paused, Run
from kit.bridge.slots import Slot
from kit.errors import KitError
from kit.models.replay import replayable
from kit.models.retries import describe, supervised, with_retries

THREAD_MEND = "Start it with `contextvars.copy_context().run`, or use `.batch()` or `Send`."


def inputs_of(example: Any) -> dict[str, Any]:
    if not isinstance(example, dspy.Example):
        raise KitError(
            f"Rows must be dspy.Example, not {type(example).__name__}. Use `kit.examples(rows, inputs=...)`."
        )
    try:
        return dict(example.inputs().items())
    except ValueError:
        raise KitError("A row does not say which fields are inputs. Call `.with_inputs(...)` on it.") from None


def sight(
    start: Callable[[dict[str, Any]], Run], examples: Sequence[dspy.Example], on_event_loop: bool, workers: int
) -> tuple[list[Slot], list[Exception]]:
    """The predictors that the rows reach, in the order of their first call, and the errors that rows ended in."""

    def visit(inputs: dict[str, Any]) -> tuple[list[Slot], Exception | None]:
        runs: list[Run] = []

        def attempt() -> None:
            runs.append(start(inputs))
            runs[-1].finish(on_event_loop)

        try:
            with_retries(attempt)
        except Paused:
            raise  # Whatever comes after the pause would stay unseen.
        except Exception as error:
            return runs[-1].journal.slots_in_order() if runs else [], error
        return runs[-1].journal.slots_in_order(), None

    rows = [inputs_of(example) for example in examples]
    with ThreadPoolExecutor(workers) as pool, supervised(), replayable():
        context = copy_context()
        visits = list(pool.map(lambda inputs: context.copy().run(visit, inputs), rows))
    slots = dict.fromkeys(slot for reached, _ in visits for slot in reached)
    return list(slots), [error for _, error in visits if error]


def nothing_found(rows: int, errors: list[Exception], escaped: set[str]) -> KitError:
    if escaped:
        cause = f"The predictor {min(escaped)} ran in a raw thread, where it cannot be tuned. {THREAD_MEND}"
    elif errors:
        cause = f"{len(errors)} of them failed, the first with {describe(errors[0])}"
    else:
        cause = "Only DSPy modules can be tuned, not LangChain or direct model calls. Give rows that reach one."
    error = KitError(f"No predictors were found in {rows} rows. {cause}")
    error.__cause__ = errors[0] if errors else None
    return error
