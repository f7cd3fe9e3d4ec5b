"""Small apps that sort words by their first letter, in each way that a model can be called."""

from typing import Literal

import dspy
import pydantic
from langchain.agents import create_agent
from langchain_core.tools import tool

import kit
from tests.shapes import chain

RULE = "Say whether the word is a fruit or a tree, and nothing else."


def words(count, start=0):
    made = [(f"{'ft'[n % 2] * 3} {n}", ("fruit", "tree")[n % 2]) for n in range(start, start + count)]
    return [dspy.Example(question=word, answer=kind).with_inputs("question") for word, kind in made]


def requests(count, start=0):
    return [
        dspy.Example(text=row.question, tool="file", args={"kind": row.answer}).with_inputs("text")
        for row in words(count, start)
    ]


class Sort(dspy.Signature):
    __doc__ = RULE
    word: str = dspy.InputField()
    answer: Literal["fruit", "tree"] = dspy.OutputField()


class Kind(pydantic.BaseModel):
    answer: Literal["fruit", "tree"]


def predictor(module=dspy.Predict):
    sort = module(Sort)
    return chain(("sort", lambda state: {"answer": sort(word=state["question"].upper()).answer}))


def chat(model, rule=RULE):
    return chain(("sort", lambda state: {"answer": model.invoke([("system", rule), ("user", state["question"])]).text}))


def structured(model, method):
    model = model.with_structured_output(Kind, method=method)
    return chain(("sort", lambda state: {"answer": model.invoke(f"{RULE}\n{state['question']}").answer}))


def agent(model, prompt=RULE, return_direct=True):
    @tool(return_direct=return_direct)
    def file(kind: Literal["fruit", "tree"]) -> str:
        """File the word under its kind."""
        return "Filed."

    return create_agent(model, [file], system_prompt=prompt)


ANSWER = kit.graders.exact_match("answer")
CALL = kit.graders.tool_calls("tool", args="args")
