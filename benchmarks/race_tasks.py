"""The simulated tasks that Race was tuned on. In each, demos help in another way."""

import math
import random
from collections import defaultdict
from typing import ClassVar

from benchmarks.race_simulation import Ask, Fields, Prefix, SimulatedTask, normal, pick


def zipf(rng: random.Random, count: int, power: float = 1.0) -> int:
    return rng.choices(range(count), [(rank + 1) ** -power for rank in range(count)])[0]


def filler(rng: random.Random, count: int) -> str:
    return " ".join(f"word{zipf(rng, 60)}" for _ in range(count))


def worked(kind: str, question: str) -> str:
    """What a model that solves the question writes."""
    return f"{kind}{pick(10**6, kind + question)}"


class Intents(SimulatedTask):
    """Seven labels. The model leans to the labels of demos that share words with the question."""

    signatures: ClassVar = {"classify": "question -> answer"}
    labels = 7

    def row(self, rng: random.Random) -> Fields:
        label = zipf(rng, self.labels, 0.5)
        topics = [label if rng.random() < 0.8 else rng.randrange(self.labels) for _ in range(3)]
        cues = " ".join(f"cue{topic}x{zipf(rng, 12)}" for topic in topics)
        return {"question": f"{cues} {filler(rng, 5)}", "answer": f"label{label}"}

    def read(self, step: str, prefix: Prefix) -> Ask:
        names = [f"label{label}" for label in range(self.labels)]
        shown = {demo["answer"] for demo in prefix.demos}
        bias = {name: 0.8 * (name in shown) + 0.45 * normal(prefix.key + name) for name in names}
        seen_with = defaultdict(set)
        for demo in prefix.demos:
            for word in demo["question"].split():
                seen_with[word].add(demo["answer"])

        def reply(question: str) -> Fields:
            votes = dict(bias)
            for word in question.split():
                is_cue = word.startswith("cue")
                if is_cue and pick(3, word) == 0:
                    votes["label" + word[3:].partition("x")[0]] += 0.6
                for name in seen_with.get(word, ()):
                    votes[name] += 0.7 if is_cue else 0.15
            return {"answer": max(names, key=votes.__getitem__)}

        return reply


class TwoSteps(SimulatedTask):
    """Only the last step has labels. Each demo has a hidden worth, and a run that passed by luck teaches a mistake."""

    signatures: ClassVar = {"plan": "question -> query", "solve": "question, query -> answer"}

    def row(self, rng: random.Random) -> Fields:
        question = f"{filler(rng, 10)} {rng.random()}"
        return {"question": question, "answer": worked("answer", question)}

    def run(self, ask: Ask, question: str) -> Fields:
        return ask("solve", question=question, query=ask("plan", question=question)["query"])

    def read(self, step: str, prefix: Prefix) -> Ask:
        worths = [
            1 + 0.8 * normal(step + demo["question"]) if demo["query"] == worked("query", demo["question"]) else -1
            for demo in prefix.demos
            if "query" in demo
        ]
        skill = 0.2 + 0.1 * prefix.luck + 0.7 * sum(worths) / (len(worths) + 1.5)

        def plan(question: str) -> Fields:
            return {"query": worked("query" if prefix.solves("plan" + question, skill) else "vague", question)}

        def solve(question: str, query: str) -> Fields:
            handicap = 0 if query == worked("query", question) else 1.8
            return {"answer": worked("answer" if prefix.solves(question, skill + 0.3 - handicap) else "no", question)}

        return plan if step == "plan" else solve


class Branches(SimulatedTask):
    """A router and three desks, one of them rare. A demo helps questions on its own topic most."""

    signatures: ClassVar = {
        "route": "question -> desk",
        **{f"desk{desk}": f"question -> reply{desk}" for desk in range(3)},
    }

    def row(self, rng: random.Random) -> Fields:
        question = f"area{zipf(rng, 3, 1.3)} topic{zipf(rng, 4)} {filler(rng, 8)} {rng.random()}"
        return {"question": question, "answer": worked("answer", question)}

    def run(self, ask: Ask, question: str) -> Fields:
        desk = ask("route", question=question)["desk"]
        return {"answer": ask(f"desk{desk}", question=question)[f"reply{desk}"]}

    def read(self, step: str, prefix: Prefix) -> Ask:
        areas = {demo["question"].split()[0] for demo in prefix.demos}
        topics = {demo["question"].split()[1] for demo in prefix.demos}

        def route(question: str) -> Fields:
            area = question.split()[0]
            right = prefix.solves("route" + question, 0.6 + 0.8 * (area in areas) + 0.15 * prefix.luck)
            return {"desk": str((int(area[-1]) + (not right)) % 3)}

        def desk(question: str) -> Fields:
            area, topic = question.split()[:2]
            skill = 0.3 * bool(topics) + 0.6 * (topic in topics) + 0.15 * prefix.luck
            right = area[-1] == step[-1] and prefix.solves(question, skill)
            return {f"reply{step[-1]}": worked("answer" if right else "no", question)}

        return route if step == "route" else desk


class Reasoning(SimulatedTask):
    """Worked demos help. Demos without reasoning teach the model to skip it, and long prompts distract."""

    signatures: ClassVar = {"think": "question -> steps, answer"}

    def row(self, rng: random.Random) -> Fields:
        question = f"{filler(rng, 20)} {rng.random()}"
        return {"question": question, "answer": worked("answer", question)}

    def read(self, step: str, prefix: Prefix) -> Ask:
        worths = [1 + 0.5 * normal("worth" + demo["question"]) for demo in prefix.demos if "steps" in demo]
        bare = len(prefix.demos) - len(worths)
        skill = 0.8 * sum(worths) / (len(worths) + 1) - 0.06 * math.sqrt(bare) - 0.012 * len(prefix.demos)
        skill += 0.1 * prefix.luck - 0.1

        def reply(question: str) -> Fields:
            answer = worked("answer" if prefix.solves(question, skill) else "no", question)
            return {"steps": f"{question} so {answer}", "answer": answer}

        return reply


class Lottery(SimulatedTask):
    """Any demos help, and the rest is luck. No choice of demos beats another, so only scoring more rows pays."""

    signatures: ClassVar = {"answer": "question -> answer"}

    def row(self, rng: random.Random) -> Fields:
        question = f"{filler(rng, 10)} {rng.random()}"
        return {"question": question, "answer": worked("answer", question)}

    def read(self, step: str, prefix: Prefix) -> Ask:
        skill = 0.5 + 0.1 * prefix.luck if prefix.demos else 0
        return lambda question: {"answer": worked("answer" if prefix.solves(question, skill) else "no", question)}


class NoisyLabels(SimulatedTask):
    """One training label in five is wrong. A wrong demo misleads, and the last demo's label attracts."""

    signatures: ClassVar = {"classify": "question -> answer"}

    def row(self, rng: random.Random) -> Fields:
        label = rng.randrange(4)
        return {"question": f"cue{label}x{zipf(rng, 20)} {filler(rng, 8)} {rng.random()}", "answer": f"label{label}"}

    def train_row(self, rng: random.Random) -> Fields:
        row = self.row(rng)
        return {**row, "answer": f"label{(int(row['answer'][-1]) + 1) % 4}"} if rng.random() < 0.2 else row

    def read(self, step: str, prefix: Prefix) -> Ask:
        right = sum(demo["question"][3] == demo["answer"][-1] for demo in prefix.demos)
        skill = 0.2 + (right - 2 * (len(prefix.demos) - right)) / (len(prefix.demos) + 4) + 0.05 * prefix.luck
        last = prefix.demos[-1]["answer"] if prefix.demos else None

        def reply(question: str) -> Fields:
            guess = last if last and pick(2, question) else f"label{pick(4, 'guess' + question)}"
            return {"answer": f"label{question[3]}" if prefix.solves(question, skill) else guess}

        return reply


TASKS = [Intents(), TwoSteps(), Branches(), Reasoning(), Lottery(), NoisyLabels()]
