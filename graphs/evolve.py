"""A model reads how earlier programs fared and writes the next. Each runs in a sandbox, once a person has approved it.

START -> begin -> score -> answer -> END   (the best candidate, on questions that none has seen)
                   ^  '--> propose -> approve
                   '---------------------'
"""

from collections.abc import Callable
from typing import Any, Required, TypedDict

import dspy
from langgraph.graph import END, START, StateGraph
from langgraph.graph.state import CompiledStateGraph

import kit
from kit.runtime.exits import RUNNING, guarded, proceed
from kit.runtime.threads import new_id
from programs.evolve import FIRST, Answerer, Candidate, Problem, Propose, add, admit, read_earlier, record
from programs.search import Search


class Input(TypedDict, total=False):
    seed: Required[int]
    folder: str  # Name an earlier run's, and the proposer learns from its candidates too.


class State(Input, total=False):
    proposals: int
    source: str  # As proposed. Only `candidate`, which comes from the approval, is ever run.
    candidate: Candidate
    best: Candidate
    best_score: float
    answers: list[str]
    status: str


def build(
    problem_of: Callable[[int], Problem], *, max_proposals: int = 3, checkpointer: Any = None
) -> CompiledStateGraph:
    proposer, answerer, is_right = dspy.Predict(Propose), Answerer(), kit.graders.exact_match()

    def attempts(state: State, source: str, questions: list[str]) -> list[dspy.Prediction]:
        find = Search(lambda: problem_of(state["seed"]).passages)
        return [answerer(source=source, question=question, find=find) for question in questions]

    def begin(state: State) -> dict[str, Any]:
        folder = state.get("folder") or f".kit/evolve/{new_id()}"
        return {"folder": folder, "candidate": add(folder, FIRST), "proposals": 0, "best_score": -1}

    def score(state: State) -> dict[str, Any]:
        candidate, rows = state["candidate"], problem_of(state["seed"]).practice
        runs = [
            {**row, "said": said.answer, "trace": said.trace, "right": is_right(dspy.Example(row), said) == 1}
            for row, said in zip(rows, attempts(state, candidate["source"], [r["question"] for r in rows]), strict=True)
        ]
        record(state["folder"], candidate, mean := sum(run["right"] for run in runs) / len(runs), runs)
        status = "solved" if mean == 1 else RUNNING if state["proposals"] < max_proposals else "out of proposals"
        return {"status": status} | ({"best": candidate, "best_score": mean} if mean > state["best_score"] else {})

    def propose(state: State) -> dict[str, Any]:
        return {"source": proposer(earlier=read_earlier(state["folder"])).source, "proposals": state["proposals"] + 1}

    def approve(state: State) -> dict[str, Any]:
        admitted = admit(state["folder"], state["source"])
        return {"candidate": admitted} if admitted else {"status": admitted["error"]}

    def answer(state: State) -> dict[str, Any]:
        questions = problem_of(state["seed"]).questions
        return {"answers": [said.answer for said in attempts(state, state["best"]["source"], questions)]}

    builder = StateGraph(State, input_schema=Input).add_node(begin).add_node(score).add_node(approve).add_node(answer)
    builder.add_node("propose", guarded(propose)).add_edge(START, "begin").add_edge("begin", "score")
    for node, following in [("score", "propose"), ("propose", "approve"), ("approve", "score")]:
        builder.add_conditional_edges(node, proceed, {"next": following, "exit": "answer"})
    return builder.add_edge("answer", END).compile(checkpointer=checkpointer)
