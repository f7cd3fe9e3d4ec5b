"""Simulated tasks written after Race was tuned, and never tuned on. One that prompts a change must move."""

import random
from typing import Any, ClassVar

from benchmarks.race_simulation import Ask, Fields, Prefix, SimulatedTask, normal
from benchmarks.race_tasks import Intents, filler, worked, zipf


class ManyLabels(Intents):
    """Forty labels, far more than an ordinary prompt shows."""

    labels = 40
    train_rows = 200


class Rules(SimulatedTask):
    """Three steps and a graded metric. A step follows a rule reliably once a demo shows it, and never slips."""

    signatures: ClassVar = {
        "extract": "question -> facts",
        "draft": "question, facts -> draft",
        "polish": "question, draft -> answer",
    }

    def row(self, rng: random.Random) -> Fields:
        question = f"rule{zipf(rng, 6)} rule{6 + zipf(rng, 6)} {filler(rng, 8)} {rng.random()}"
        return {"question": question, "answer": " ".join(worked(step, question) for step in self.signatures)}

    def metric(self, example: Any, prediction: Any, trace: Any = None) -> float:
        return len(set(example["answer"].split()) & set(prediction["answer"].split())) / len(self.signatures)

    def run(self, ask: Ask, question: str) -> Fields:
        facts = ask("extract", question=question)["facts"]
        return ask("polish", question=question, draft=ask("draft", question=question, facts=facts)["draft"])

    def read(self, step: str, prefix: Prefix) -> Ask:
        output = self.signatures[step].split()[-1]
        right = [demo for demo in prefix.demos if worked(step, demo["question"]) in demo[output]]
        shown = {rule for demo in right for rule in demo["question"].split()[:2]}
        harm = 0.25 * (len(prefix.demos) - len(right))

        def reply(question: str, **earlier: str) -> Fields:
            skill = 0.1 + 0.5 * len(shown.intersection(question.split()[:2])) - harm
            part = worked(step if skill + normal(step + question) > 0 else "no", question)
            return {output: " ".join([*earlier.values(), part])}

        return reply


class NoHelp(SimulatedTask):
    """A strong model that each demo distracts a little, so that there is next to nothing to gain."""

    signatures: ClassVar = {"answer": "question -> answer"}

    def row(self, rng: random.Random) -> Fields:
        question = f"{filler(rng, 10)} {rng.random()}"
        return {"question": question, "answer": worked("answer", question)}

    def read(self, step: str, prefix: Prefix) -> Ask:
        skill = 1.2 - 0.012 * len(prefix.demos) + 0.05 * prefix.luck * bool(prefix.demos)
        return lambda question: {"answer": worked("answer" if prefix.solves(question, skill) else "no", question)}


TASKS = [ManyLabels(), Rules(), NoHelp()]
