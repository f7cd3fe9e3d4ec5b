"""A graph's shape, its call sites and the prompts that they really send."""

from collections import defaultdict
from dataclasses import asdict, dataclass
from typing import Any

import dspy

from kit.bridge.chat_demos import Addition
from kit.bridge.chat_site import ChatSite
from kit.bridge.graph_builder import in_words
from kit.bridge.sites import CallSite
from kit.bridge.tuning import Tuning
from kit.evaluation.evaluate import evaluate
from kit.evaluation.program import GraphProgram
from kit.values import plain


@dataclass
class Overview:
    edges: list[dict[str, Any]]
    predictors: list[dict[str, Any]]
    tunings: dict[str, str]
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
                lines += [f"  [{message['role']}]", *(f"    {line}" for line in _shown(message).splitlines())]
        for name, text in self.tunings.items():
            lines += ["", f"Tuning of {name}, as text for your source", "", text]
        return "\n".join([*lines, "", *self.notes]).strip()


def _shown(message: dict[str, Any]) -> str:
    content = message.get("content") or []
    parts = [content] if isinstance(content, str) else [part.get("text") or f"({part.get('type')})" for part in content]
    calls = (call.get("function", call) for call in message.get("tool_calls") or ())
    return "\n".join([*parts, *(f"calls {call['name']} {call.get('arguments', '')}" for call in calls)])


def _as_source(site: CallSite, tuning: Tuning) -> str:
    """A chat model's tuning as the words to add to its prompt, and a predictor's as Python."""
    if isinstance(site, ChatSite):
        return Addition(tuning, site.tools, site.schema).text
    lines = []
    if tuning.instructions:
        lines.append(f"predictor.signature = predictor.signature.with_instructions({tuning.instructions!r})")
    if tuning.demos is not None:
        lines += ["predictor.demos = [", *(f"    dspy.Example({demo!r})," for demo in tuning.demos), "]"]
    return "\n".join([*lines, *([f"predictor.config.update({tuning.settings!r})"] if tuning.settings else [])])


def overview(program: GraphProgram, examples: list[dspy.Example]) -> Overview:
    drawn = program.source.get_graph(xray=True)
    edges = [{"source": edge.source, "target": edge.target, "conditional": edge.conditional} for edge in drawn.edges]
    tuned = program.binding().tunings
    tunings = {site.name: text for site in program.sites if (text := _as_source(site, tuned[site.name]))}
    for name in (name for name, tuning in tuned.items() if tuning.pool):
        tunings[name] = f"{tunings.get(name, '')}\n# Only the saved program can add {tuned[name].pooled()}.".strip()
    if not examples:
        return Overview(
            edges, [], tunings, ["To see the call sites and their prompts, give rows: --train FILE --inputs COLUMN"]
        )
    # Scored 0, since a failed row keeps its steps.
    report = evaluate(program, lambda example, prediction: False, examples, keep_calls=True)
    if report.stopped:
        raise report.stopped
    prompts: dict[str, Any] = {}
    for row in report.rows:
        for call in row.outcome.calls if row.outcome else ():
            if sent := call.model_call:
                reply = {"role": "reply", "content": sent.reply} | (
                    {"tool_calls": sent.tool_calls} if sent.tool_calls else {}
                )
                prompts.setdefault(call.name or call.node, [*sent.messages, reply])
    notes = [f"The graph is built with {in_words(program.graph_options)}."] * bool(program.graph_options)
    notes += [*report.notes, *(f"{count} of the rows failed: {cause}" for cause, count in report.causes.items())]
    if unseen := [site.name for site in program.sites if site.name not in prompts]:
        notes.append(f"These rows did not reach {', '.join(unseen)}. Raise --limit to see them.")
    elif not prompts:
        notes.append("These rows reached no predictor or chat model.")
    return Overview(edges, [{"name": name, "messages": plain(sent)} for name, sent in prompts.items()], tunings, notes)
