"""A simulated model cheap enough for a million calls. It reads only the prompt and backs no claim about real quality.

It stands where DSPy's adapter does, so no time goes on formatting. It shows a task exactly the demos and fields that
DSPy would print, keeps a reply cache that starts cold, and counts every call that misses it.
"""

import hashlib
import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from statistics import NormalDist, fmean
from typing import Any, ClassVar

import dspy

from kit.testing import scripted_lm

Fields = dict[str, str]
Ask = Callable[..., Fields]

SYSTEM_TOKENS = 120
TOKENS_A_FIELD = 8
TEST_ROWS = 1000
_QUANTILES = [NormalDist().inv_cdf((index + 0.5) / 4096) for index in range(4096)]


def pick(count: int, text: str) -> int:
    """A number below `count` that depends only on the text."""
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=4).digest()) % count


def normal(text: str) -> float:
    """A standard normal draw that depends only on the text."""
    return _QUANTILES[pick(len(_QUANTILES), text)]


def tokens(fields: Mapping[str, Any]) -> int:
    return sum(TOKENS_A_FIELD + len(str(value)) // 4 for value in fields.values())


@dataclass
class Prefix:
    """The part of a prompt that comes before the inputs."""

    instructions: str
    demos: list[Fields]

    @cached_property
    def key(self) -> str:
        return hashlib.blake2b(repr((self.instructions, self.demos)).encode(), digest_size=8).hexdigest()

    @cached_property
    def tokens(self) -> int:
        return SYSTEM_TOKENS + len(self.instructions) // 4 + sum(map(tokens, self.demos))

    @cached_property
    def luck(self) -> float:
        """What wording and order do to a prompt, which nothing but trying it reveals."""
        return normal(self.key)

    def solves(self, question: str, skill: float) -> bool:
        """Some questions are hard under every prompt, and each prompt has slips of its own."""
        return skill + 0.85 * normal(question) + 0.53 * normal(self.key + question) > 0


class SimulatedTask:
    """A program, its rows, and how the simulated model responds to demos."""

    signatures: ClassVar[dict[str, str]]
    train_rows = 100

    def row(self, rng: random.Random) -> Fields:
        """A question and its labels."""
        raise NotImplementedError

    def run(self, ask: Ask, question: str) -> Fields:
        """The program: `ask(step, **inputs)` calls a predictor."""
        (only,) = self.signatures
        return ask(only, question=question)

    def read(self, step: str, prefix: Prefix) -> Ask:
        """The model, once it has read a prefix: a function from inputs to outputs."""
        raise NotImplementedError

    def metric(self, example: Any, prediction: Any, trace: Any = None) -> float:
        return float(example["answer"] == prediction["answer"])

    def train_row(self, rng: random.Random) -> Fields:
        return self.row(rng)

    def splits(self, seed: int, val_rows: int) -> tuple[list[dspy.Example], list[dspy.Example]]:
        rng = random.Random(seed)
        rows = [self.train_row(rng) for _ in range(self.train_rows)] + [self.row(rng) for _ in range(val_rows)]
        examples = [dspy.Example(**row).with_inputs("question") for row in rows]
        return examples[: self.train_rows], examples[self.train_rows :]

    @cached_property
    def test(self) -> list[Fields]:
        rng = random.Random("test")
        return [self.row(rng) for _ in range(TEST_ROWS)]

    def test_score(self, program: dspy.Module) -> float:
        steps = {name: self.read(name, _prefix(p.signature, p.demos)) for name, p in program.named_predictors()}

        def ask(step: str, **inputs: str) -> Fields:
            return steps[step](**inputs)

        return fmean(self.metric(row, self.run(ask, row["question"])) for row in self.test)


class Program(dspy.Module):
    def __init__(self, task: SimulatedTask) -> None:
        self.run = lambda ask, question: task.run(ask, question)  # Copies share a function, and so the task.
        for name, signature in task.signatures.items():
            setattr(self, name, dspy.Predict(dspy.Signature(signature, f"Do the {name} step.")))

    def forward(self, question: str) -> dspy.Prediction:
        return dspy.Prediction(**self.run(lambda step, **inputs: getattr(self, step)(**inputs), question))


class SimulatedModel:
    def __init__(self, task: SimulatedTask) -> None:
        self.task = task
        self.calls = self.input_tokens = 0
        self._steps = {_field_names(dspy.Signature(text)): name for name, text in task.signatures.items()}
        self._read: dict[tuple[int, int], tuple[Prefix, Ask, object]] = {}
        self._replies: dict[tuple[str, str], Fields] = {}

    def installed(self) -> Any:
        lm = scripted_lm("")  # Never called: DSPy only insists that there is one.
        return dspy.context(lm=lm, adapter=self, warn_on_type_mismatch=False)

    def __call__(self, lm: Any, lm_kwargs: Any, signature: Any, demos: list[Any], inputs: Fields) -> list[Fields]:
        identity = (id(signature), id(demos))
        if identity not in self._read:
            prefix = _prefix(signature, demos)
            step = self._steps.get(_field_names(signature))
            reply = self.task.read(step, prefix) if step else _proposer(signature)
            self._read[identity] = (prefix, reply, (signature, demos))  # Held, so that their ids are not reused.
        prefix, reply, _ = self._read[identity]
        request = (prefix.key, repr(inputs))
        if request not in self._replies:
            self.calls += 1
            self.input_tokens += prefix.tokens + tokens(inputs)
            self._replies[request] = reply(**inputs)
        return [self._replies[request]]


def _field_names(signature: Any) -> tuple[str, ...]:
    return tuple(signature.fields)


def _prefix(signature: Any, demos: list[Any]) -> Prefix:
    inputs, outputs = signature.input_fields, signature.output_fields
    shown = [demo for demo in demos if any(name in demo for name in inputs) and any(name in demo for name in outputs)]
    return Prefix(signature.instructions, [{k: demo[k] for k in (*inputs, *outputs) if k in demo} for demo in shown])


def _proposer(signature: Any) -> Ask:
    """Answers MIPROv2's requests for summaries and instructions, with text that changes only a prompt's luck."""
    return lambda **inputs: dict.fromkeys(signature.output_fields, f"Wording {pick(10**6, repr(inputs))}.")
