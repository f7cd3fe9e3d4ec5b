"""Input tokens of a long tool run, with the whole history in the prompt and with compaction.

    python -m benchmarks.compaction

The model is simulated: it reads one page of a ledger a step and must report the sum of the figures that it can see in
its prompt. The count includes the calls that compaction itself makes.
"""

import operator
import random
import re
from typing import Annotated, Any, TypedDict

import dspy
from langgraph.graph import END, START, StateGraph

import kit
from kit.models.meter import meter
from kit.runtime.compaction import Notes, compaction
from kit.runtime.tools import run_tools
from kit.runtime.tools.values import as_text
from kit.testing import scripted_lm

WORDS = ["stock", "was", "counted", "in", "the", "north", "store", "and", "agreed", "with", "invoices", "from", "May"]


class State(TypedDict, total=False):
    goal: str
    steps: Annotated[list[Any], operator.add]
    notes: Notes
    context: str
    calls: dspy.ToolCalls
    answer: int


def figure(page: int) -> int:
    return random.Random(page).randrange(1000)


def simulated_model(prompt: Any) -> dict[str, Any]:
    figures = {int(page): int(value) for page, value in re.findall(r"page (\d+) totals (\d+)", prompt.text)}
    if "findings" in prompt.output_fields:
        findings = "; ".join(f"page {page} totals {value}" for page, value in figures.items())
        return {"findings": findings, "constraints": [], "open_work": f"Read on from page {len(figures) + 1}."}
    pages = int(re.findall(r"all (\d+) pages", prompt.text)[0])
    calls = [{"name": "read", "args": {"page": len(figures) + 1}}] if len(figures) < pages else []
    return {"calls": {"tool_calls": calls}, "answer": sum(figures.values())}


def whole_history(state: State) -> State:
    return {"context": "\n".join([f"Goal: {state['goal']}", *map(as_text, state["steps"])])}


def run(prepare: Any, pages: int, characters: int) -> tuple[Any, bool]:
    """The run's usage, and whether its answer was right."""

    @kit.tool
    def read(page: int) -> str:
        prose = " ".join(random.Random(page).choices(WORDS, k=characters))
        return f"page {page} totals {figure(page)}. {prose}"[:characters]

    class Act(dspy.Signature):
        """Call a tool for the next step, or call none and give the answer."""

        tools: list[dspy.Tool] = dspy.InputField(default=[dspy.Tool(read)])
        context: str = dspy.InputField()
        calls: dspy.ToolCalls = dspy.OutputField()
        answer: int = dspy.OutputField()

    builder = StateGraph(State)
    builder.add_node("prepare", prepare).add_node("act", kit.node(dspy.Predict(Act)))
    builder.add_node("tools", lambda state: {"steps": run_tools([read], state["calls"])})
    builder.add_edge(START, "prepare").add_edge("prepare", "act").add_edge("tools", "prepare")
    builder.add_conditional_edges("act", lambda state: "tools" if state["calls"].tool_calls else END)
    with dspy.context(lm=scripted_lm(simulated_model, record=False)), meter() as used:
        state = builder.compile().invoke(State(goal=f"Add up all {pages} pages of the ledger."))
    return used.usage, state["answer"] == sum(map(figure, range(1, pages + 1)))


def main() -> None:
    print("| Steps | Characters a result | Whole history | Compacted | Ratio | Calls | Both right |")
    print("| --- " * 7 + "|")
    for pages, characters in [(40, 400), (40, 1600), (40, 6000), (400, 1600)]:
        (whole, right), (small, still_right) = (run(each, pages, characters) for each in (whole_history, compaction()))
        print(
            f"| {pages} | {characters:,} | {whole.input_tokens:,} | {small.input_tokens:,} "
            f"| {whole.input_tokens / small.input_tokens:.1f} | {whole.calls} and {small.calls} "
            f"| {'yes' if right and still_right else 'no'} |"
        )


if __name__ == "__main__":
    main()
