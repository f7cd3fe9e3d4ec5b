"""Since Python 3.14 an annotation may name what only a type checker imports, with no quotes and no future import."""

from typing import TYPE_CHECKING

import dspy
from langchain_core.tools import tool
from langgraph.graph import START, StateGraph

import kit
from kit.testing import scripted_lm

if TYPE_CHECKING:
    from decimal import Decimal as Unseen


@tool
def send(text: str) -> str:
    """Send it."""
    raise AssertionError


class Answer(dspy.Module):
    def __init__(self):
        self.predict = dspy.Predict("question -> answer")

    def forward(self, question: Unseen) -> Unseen:
        return dspy.Prediction(answer=send.invoke({"text": self.predict(question=question).answer}))


def metric(example: Unseen, prediction: Unseen, trace: Unseen) -> Unseen:
    return prediction.answer == "YES"


def stand_in(text: Unseen) -> Unseen:
    return text.upper()


def test_metrics_modules_and_stand_ins_may_have_them():
    graph = StateGraph(dict).add_node("answer", kit.node(Answer())).add_edge(START, "answer").compile()
    rows = kit.examples([{"question": "Well?"}], inputs="question")
    for subject in (Answer(), graph):
        assert kit.evaluate(
            subject, metric, rows, lm=scripted_lm({"answer": "yes"}), stand_ins={"send": stand_in}
        ).score
