"""The result of one row."""

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import dspy

from kit.bridge.outcome import Outcome
from kit.errors import KitError
from kit.evaluation.metric import PASS_MARK, Grade, worth_learning
from kit.models.usage import Call, Usage
from kit.values import digest, plain


@dataclass(slots=True)
class Row:
    """A run and its score. With several trials, the score is their mean and the rest is that of the worst."""

    index: int
    example: dspy.Example
    trial: int = 0
    prediction: dspy.Prediction | None = None
    score: float = 0.0
    parts: dict[str, float] = field(default_factory=dict)
    feedback: str | None = None
    status: Literal["ok", "error"] = "ok"
    error: str | None = None
    failed_at: str | None = None
    usage: Usage = field(default_factory=Usage)
    seconds: float = 0.0
    trace_id: str | None = None
    trace: Sequence[tuple[str, dict[str, Any], dict[str, Any]]] = ()
    calls: Sequence[Call] = ()
    trials: Sequence[Row] = ()
    key: str = ""
    weakest: float = 1.0  # The lowest of the scores that were combined into `score`.
    judges: Sequence[str] = ()
    shortcuts: Sequence[str] = ()  # The call site of each call that a shortcut answered.
    graded_fields: Sequence[str] = field(default=(), compare=False)  # Those that the metric is known to read.
    outcome: Outcome | None = field(default=None, repr=False, compare=False)

    def __post_init__(self) -> None:
        self.key = self.key or digest(dict(self.example.items()))

    @property
    def passed(self) -> bool:
        return self.worth_learning()

    def worth_learning(self, threshold: float = PASS_MARK) -> bool:
        return worth_learning(Grade(self.score, weakest=self.weakest), threshold)

    @property
    def runs(self) -> Sequence[Row]:
        return self.trials or (self,)

    @property
    def cause(self) -> str:
        return cause_of(self.error or "")

    @property
    def outputs(self) -> dict[str, Any]:
        """The final state without the inputs that it repeats."""
        inputs = self.example.inputs()
        fields = self.prediction.items() if self.prediction is not None else ()
        return {name: value for name, value in fields if name not in inputs or plain(value) != plain(inputs[name])}


def inputs_of(example: Any) -> dict[str, Any]:
    if not isinstance(example, dspy.Example):
        raise KitError(
            f"Rows must be dspy.Example, not {type(example).__name__}. Use `kit.examples(rows, inputs=...)`."
        )
    try:
        return dict(example.inputs().items())
    except ValueError:
        raise KitError("A row does not say which fields are inputs. Call `.with_inputs(...)` on it.") from None


def cause_of(error: str) -> str:
    """The error's first line, by which errors are counted, without the addresses of objects."""
    line = re.sub(r" at 0x[0-9a-f]+", "", error.partition("\n")[0])
    return line if len(line) <= 300 else f"{line[:300].rsplit(maxsplit=1)[0]} ..."


def data_hash(examples: Iterable[dspy.Example]) -> str:
    return digest([digest(dict(example.items())) for example in examples])


def input_key(example: dspy.Example) -> str:
    """The inputs, whatever their letter case and spacing."""
    text = json.dumps(plain(example.inputs()), sort_keys=True, ensure_ascii=False)
    return " ".join(text.casefold().split()).replace(' "', '"').replace('" ', '"')
