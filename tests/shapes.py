"""Small graphs and models that several test files share."""

from itertools import pairwise
from typing import TypedDict

import dspy
from langgraph.graph import START, StateGraph

from kit.testing import scripted_lm


class State(TypedDict, total=False):
    question: str
    topic: str
    answer: str


def chain(*nodes, state=State, **compile_options):
    """A graph that runs functions, or (name, node) pairs, one after another."""
    named = [node if isinstance(node, tuple) else (node.__name__, node) for node in nodes]
    builder = StateGraph(state)
    for name, node in named:
        builder.add_node(name, node)
    for source, target in pairwise([START, *(name for name, _ in named)]):
        builder.add_edge(source, target)
    return builder.compile(**compile_options)


def rows(count, start=0):
    return [
        dspy.Example(question=f"word{n}", answer=f"WORD{n}").with_inputs("question")
        for n in range(start, start + count)
    ]


def exact(example, prediction, trace=None):
    return example.answer == prediction.answer


def learner(prompt):
    """Repeats its input. It shouts the answer for every third word, and for all once a demo or a rule shows how."""
    text = str(next(iter(prompt.inputs.values()), ""))
    taught = "SHOUT" in prompt.instructions or any(demo.get("answer", "").isupper() for demo in prompt.demos)
    lucky = text[4:].isdigit() and int(text[4:]) % 3 == 0
    return {name: text.upper() if name == "answer" and (taught or lucky) else text for name in prompt.output_fields}


def learner_lm(**settings):
    return scripted_lm(learner, **settings)


def two_steps(**compile_options):
    pick, respond = dspy.Predict("question -> topic"), dspy.Predict("topic -> answer")

    def first(state):
        return {"topic": pick(question=state["question"]).topic}

    def second(state):
        return {"answer": respond(topic=state["topic"]).answer}

    return chain(first, second, **compile_options)


def mark(program):
    """Give each predictor a demo and instructions that name it."""
    for index, predictor in enumerate(program.predictors()):
        predictor.signature = predictor.signature.with_instructions(f"tuned{index}")
        texts = [name for name, field in predictor.signature.fields.items() if field.annotation is str]
        predictor.demos = [dspy.Example(dict.fromkeys(texts, f"demo{index}"))]
    return program


def after_an_outage(work):
    outages = [ConnectionError("The model is down.")]

    def fail_once(state):
        if outages:
            raise outages.pop()
        return work(state)

    return fail_once
