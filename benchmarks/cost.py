"""The search for the cheapest models, beside trying all 243 assignments: python -m benchmarks.cost

Each graph is a chain of five call sites of random difficulty and length, and there are three simulated models. They
read only the prompt, and back no claim about real quality. No reply is cached, and every call is counted.
"""

import argparse
import itertools
import random
from dataclasses import dataclass
from functools import cache, partial
from statistics import fmean, median
from typing import Any, NamedTuple, TypedDict

import dspy
import numpy as np
from langgraph.graph import START, StateGraph

import kit
from benchmarks.race_simulation import normal
from kit.models.meter import meter
from kit.optimize.cost.goal import TOLERANCE
from kit.optimize.cost.selection import holds
from kit.testing import scripted_lm

SITES = 5
SKILLS = {"large": 3.0, "medium": 2.0, "small": 1.0}  # In standard deviations of a row's difficulty.
PRICES = {"large": (2.5, 10.0), "medium": (0.5, 2.0), "small": (0.1, 0.4)}
TRAIN_ROWS, TRUE_ROWS = 30, 20_000


class State(TypedDict, total=False):
    question: str
    work: str


@dataclass(frozen=True)
class World:
    seed: int
    gain_of_demos: float = 0.0

    def site(self, number: int) -> tuple[float, int]:
        """Its difficulty, and the words of its instructions. Even the large model fails the hardest one time in six."""
        rng = random.Random(f"{self.seed} {number}")
        return rng.uniform(-3, 2), rng.randint(20, 400)

    def is_right(self, model: str, number: int, taught: bool, question: str) -> bool:
        """Some rows are hard for every model, and each model has slips of its own."""
        return SKILLS[model] + self.gain_of_demos * taught > self.site(number)[0] + _luck(model, number, question)

    def reply(self, model: str, prompt: Any) -> dict[str, str]:
        number = int(prompt.instructions.split()[1])
        is_right = self.is_right(model, number, bool(prompt.demos), prompt.inputs["question"])
        return {"result": prompt.inputs["work"] + ("+" if is_right else "-")}

    def models(self) -> list[dspy.LM]:
        return [scripted_lm(partial(self.reply, name), name=name, price=PRICES[name], record=False) for name in SKILLS]

    def graph(self) -> Any:
        def step(number: int) -> Any:
            instructions = f"Step {number} " + "word " * self.site(number)[1]
            predict = dspy.Predict(dspy.Signature("question, work -> result", instructions))
            return lambda state: {"work": predict(question=state["question"], work=state.get("work", ">")).result}

        builder = StateGraph(State).add_sequence([(f"step{number}", step(number)) for number in range(SITES)])
        return builder.add_edge(START, "step0").compile()

    def rows(self, split: str, count: int) -> list[dspy.Example]:
        rows = (dspy.Example(question=f"{split} {self.seed} {n}", work=">" + "+" * SITES) for n in range(count))
        return [row.with_inputs("question") for row in rows]

    @cache  # noqa: B019
    def passes(self, model: str, number: int, taught: bool, split: str, count: int) -> np.ndarray:
        questions = (f"{split} {self.seed if split == 'val' else ''} {n}" for n in range(count))
        bar = SKILLS[model] + self.gain_of_demos * taught - self.site(number)[0]
        return bar > _lucks(model, number, tuple(questions))

    def scores(self, models: tuple[str, ...], split: str, count: int, taught: Any = (False,) * SITES) -> np.ndarray:
        return np.all([self.passes(models[n], n, taught[n], split, count) for n in range(SITES)], axis=0).astype(float)


def _luck(model: str, number: int, question: str) -> float:
    return 0.85 * normal(f"{number} {question}") + 0.53 * normal(f"{model} {number} {question}")


@cache
def _lucks(model: str, number: int, questions: tuple[str, ...]) -> np.ndarray:
    return np.array([_luck(model, number, question) for question in questions])


class Outcome(NamedTuple):
    cost: float  # As a share of that of the truly cheapest assignment within the tolerance.
    loss: float  # The true one.
    calls: int


def metric(example: dspy.Example, prediction: dspy.Prediction) -> bool:
    return example.work == prediction.work


def compared(world: World, val_rows: int) -> tuple[Outcome, Outcome]:
    """What the search finds, and what running every assignment on the same rows would, by the same rule."""
    graph, lms, sample = world.graph(), world.models(), world.rows("sample", 1)
    usages = {lm.model: kit.evaluate(graph, metric, sample, lm=lm).usage.by_node for lm in lms}
    costs = {
        models: sum(usages[model][f"step{n}"].total.dollars or 0 for n, model in enumerate(models))
        for models in itertools.product(SKILLS, repeat=SITES)
    }
    cheapest_first, large = sorted(costs, key=costs.__getitem__), ("large",) * SITES

    def loss(models: tuple[str, ...], *taught: Any) -> float:
        return world.scores(large, "true", TRUE_ROWS).mean() - world.scores(models, "true", TRUE_ROWS, *taught).mean()

    best = next(costs[models] for models in cheapest_first if loss(models) <= TOLERANCE)
    on_val = partial(world.scores, split="val", count=val_rows)
    found = next(each for each in cheapest_first if holds(list(on_val(each) - on_val(large)), TOLERANCE))
    everything = Outcome(costs[found] / best, loss(found), len(costs) * SITES * val_rows)

    splits: dict[str, Any] = {"train": world.rows("train", TRAIN_ROWS), "val": world.rows("val", val_rows)}
    with dspy.context(lm=lms[0]):
        with meter() as spent:
            program = kit.compile(graph, metric, **splits, models=lms, goal="cost", workers=1, on_estimate=id).program
        cost = kit.evaluate(program, metric, sample).per_row["dollars"] or 0
    steps = program.predictors()
    true_loss = loss(tuple((step.lm or lms[0]).model for step in steps), [bool(step.demos) for step in steps])
    return Outcome(cost / best, true_loss, spent.usage.total.calls), everything


def table(outcomes: dict[str, list[Outcome]]) -> str:
    head = "Cost against the best, mean (median) | Within 10% of it | True loss in points, mean (worst) | Calls"
    lines = [f"| Search | {head} |", "| --- " * 5 + "|"]
    for name, found in outcomes.items():
        costs, losses, calls = zip(*found, strict=True)
        near = f"{sum(cost <= 1.1 for cost in costs)} of {len(costs)}"
        lost = f"{100 * fmean(losses):.1f} ({100 * max(losses):.1f})"
        lines.append(f"| {name} | {fmean(costs):.2f} ({median(costs):.2f}) | {near} | {lost} | {fmean(calls):,.0f} |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--graphs", type=int, default=10)
    parser.add_argument("--first-seed", type=int, default=1000, help="the search was designed on seeds below 1000")
    parser.add_argument("--val", type=int, default=200, help="validation rows")
    args = parser.parse_args()
    pairs = [compared(World(args.first_seed + n), args.val) for n in range(args.graphs)]
    ours, everything = map(list, zip(*pairs, strict=True))
    print(table({'`goal="cost"`': ours, "All 243 assignments": everything}))


if __name__ == "__main__":
    main()
