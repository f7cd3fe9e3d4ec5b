"""A graph's shape, its predictors and the prompts that they really send."""

from collections import defaultdict
from dataclasses import asdict, dataclass
from typing import Any

import dspy

from kit.evaluation.evaluate import evaluate
from kit.evaluation.program import GraphProgram
from kit.values import plain


@dataclass
class Overview:
    edges: list[dict[str, Any]]
    predictors: list[dict[str, Any]]
    notes: list[str]

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        targets = defaultdict(list)
        for edge in self.edges:
            targets[edge["source"], " or " if edge["conditional"] else " and "].append(edge["target"])
        lines = ["Graph", *(f"  {source} -> {word.join(nodes)}" for (source, word), nodes in targets.items())]
        for predictor in self.predictors:
            lines += ["", f"Predictor {predictor['name']}"]
            for message in predictor["messages"]:
                lines += [f"  [{message['role']}]", *(f"    {line}" for line in str(message["content"]).splitlines())]
        return "\n".join([*lines, "", *self.notes]).strip()


def overview(program: GraphProgram, examples: list[dspy.Example]) -> Overview:
    drawn = program.source.get_graph(xray=True)
    edges = [{"source": edge.source, "target": edge.target, "conditional": edge.conditional} for edge in drawn.edges]
    if not examples:
        return Overview(edges, [], ["To see the predictors and their prompts, give rows: --train FILE --inputs COLUMN"])
    # Scored 0, since a failed row keeps its steps.
    report = evaluate(program, lambda example, prediction: False, examples, keep_calls=True)
    if report.stopped:
        raise report.stopped
    prompts: dict[str, Any] = {}
    for row in report.rows:
        for call in row.outcome.calls if row.outcome else ():
            if sent := call.model_call:
                prompts.setdefault(call.name, [*sent.messages, {"role": "reply", "content": sent.reply}])
    notes = [*report.notes, *(f"{count} of the rows failed: {cause}" for cause, count in report.causes.items())]
    if unseen := [site.name for site in program.sites if site.name not in prompts]:
        notes.append(f"These rows did not reach {', '.join(unseen)}. Raise --limit to see them.")
    elif not prompts:
        notes.append("These rows reached no DSPy predictor.")
    return Overview(edges, [{"name": name, "messages": plain(sent)} for name, sent in prompts.items()], notes)
