"""Mini DSPy beside DSPy: multi-hop question answering written three ways, before and after bootstrapping."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import dspy

import kit
from evals.command import quietly
from evals.multihop import encyclopedia, metric, rows
from evals.versus import multihop_by_hand as by_hand
from evals.versus.bridge import complete, on_the_minis, wants_short_prompts
from evals.versus.multihop_on_minis import MultiHop
from evals.versus.pairs import Check, Figure, Pair, Side, Work, lines_of_code
from graphs.multihop import build
from kit.mini import modules, optimizers
from kit.models.meter import meter
from kit.testing import scripted_lm
from programs.search import Search

TRAIN, ASKED = rows[:12], rows[12:18]
SIZES = {"max_bootstrapped_demos": 2, "max_labeled_demos": 4}
find = Search(lambda: encyclopedia.passages)


def checks(folder: Path) -> Iterator[Check | Figure]:
    # The version by hand has no second try at a reply that does not parse, so here nobody has.
    with on_the_minis(retries=False):
        mini, real = MultiHop(find), kit.GraphProgram(build(find)).discover(ASKED[:1])
        yield from _three_ways("No demos", mini, real)

        train = [modules.Example(row.items()).with_inputs("question") for row in TRAIN]
        mini = optimizers.BootstrapFewShot(metric, **SIZES).compile(mini, trainset=train)
        with quietly():
            real = dspy.BootstrapFewShot(metric, **SIZES, max_errors=len(TRAIN) + 1).compile(real, trainset=TRAIN)
        picked = ([(step, demo) for step, demos in _demos(each).items() for demo in demos] for each in (mini, real))
        yield Check("Bootstrap picks the same demos", next(picked), next(picked), "demos")
        yield from _three_ways("With demos", mini, real)

    hand, minis = (lines_of_code([f"evals.versus.multihop_{way}"]) for way in ("by_hand", "on_minis"))
    yield Figure("Lines of the graph", f"{minis} (by hand: {hand})", str(lines_of_code(["graphs.multihop"])))


def _three_ways(label: str, mini: MultiHop, real: Any) -> Iterator[Check]:
    ask = partial(by_hand.ask_briefly if wants_short_prompts() else by_hand.ask_in_xml, complete)
    sent, answers = _run(lambda question: real(question=question).answer)
    for way, program in (
        ("by hand", lambda question: by_hand.answer(question, find, ask, _demos(real))),
        ("minis", lambda question: mini(question=question).answer),
    ):
        our_sent, our_answers = _run(program)
        yield Check(f"{label}, {way}: byte-identical messages", our_sent, sent, "calls")
        yield Check(f"{label}, {way}: same answers", our_answers, answers, "answers")


def _run(program: Callable[[str], str]) -> tuple[list[Any], list[str | None]]:
    """The messages that reached the model, and the answers: None where a reply could not be read."""
    answers: list[str | None] = []
    with meter(keep_calls=True) as used:
        for row in ASKED:
            try:
                answers.append(program(row.question))
            except dspy.AdapterParseError, ValueError:
                answers.append(None)
    return [call.messages for call in used.calls], answers if any(answers) else []


def _demos(program: Any) -> dict[str, list[dict[str, str]]]:
    """By the output that their predictor writes."""
    return {
        "name" if name.startswith("write_query") else "answer": [
            {key: value for key, value in demo.items() if key != "augmented"} for demo in predictor.demos
        ]
        for name, predictor in program.named_predictors()
    }


@contextmanager
def _mini_calls(folder: Path) -> Iterator[Work]:
    predict = modules.Predict("question -> answer")
    with modules.context(lm=modules.LM("instant", lambda messages: modules.Reply("<answer>\nyes\n</answer>"))):
        yield lambda steps: [predict(question="?") for _ in range(steps)]


@contextmanager
def _real_calls(folder: Path) -> Iterator[Work]:
    predict = dspy.Predict("question -> answer")
    with dspy.context(lm=scripted_lm({"answer": "yes"}, record=False)):
        yield lambda steps: [predict(question="?") for _ in range(steps)]


PAIR = Pair(
    "DSPy",
    checks,
    Side(["kit.mini.signatures", "kit.mini.modules", "kit.mini.optimizers"], "import kit.mini.optimizers", _mini_calls),
    Side(["dspy"], "from dspy import BootstrapFewShot, LM, Predict", _real_calls),
    step="A predictor's call",
    only_real="Nested types, tools, images, providers, caching, async, streaming, optimizers of instructions",
)
