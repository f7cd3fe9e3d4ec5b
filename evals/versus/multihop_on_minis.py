"""graphs/multihop.py on the minis.

The graph is built in `forward`, so that each copy that an optimizer makes runs its own predictors. A compiled graph
would go on calling the originals, which is the problem that `kit.GraphProgram` solves for real graphs.
"""

from collections.abc import Callable

from evals.versus.bridge import mini_signature
from graphs.multihop import State
from kit.mini.graph import END, START, StateGraph
from kit.mini.modules import Module, Predict, Prediction
from programs.multihop import Answer, WriteQuery


class MultiHop(Module):
    def __init__(self, find: Callable[..., list[str]], hops: int = 2) -> None:
        self.find, self.hops = lambda *args, **options: find(*args, **options), hops  # Copies share a function.
        self.write_query = Predict(mini_signature(WriteQuery))
        self.answer = Predict(mini_signature(Answer))

    def forward(self, question: str) -> Prediction:
        def search(state: State) -> State:
            found = self.find(state["question"])
            return {"found": found, "context": "\n".join(found), "searches": 1}

        def search_again(state: State) -> State:
            found = state["found"] + self.find(state["query"], skip=state["found"])
            return {"found": found, "context": "\n".join(found), "searches": state["searches"] + 1}

        def ask(predictor: Predict, state: State) -> Prediction:
            return predictor(context=state["context"], question=state["question"])

        def next_step(state: State) -> str:
            return "write_query" if state["searches"] < self.hops else "answer"

        builder = StateGraph(State).add_node("search", search).add_node("search_again", search_again)
        builder.add_node("write_query", lambda state: {"query": ask(self.write_query, state).name})
        builder.add_node("answer", lambda state: ask(self.answer, state))
        builder.add_edge(START, "search").add_edge("write_query", "search_again").add_edge("answer", END)
        builder.add_conditional_edges("search", next_step).add_conditional_edges("search_again", next_step)
        return Prediction(builder.compile().invoke({"question": question}))
