"""Turning labels and passing runs into chats: the request that the trained model will get, and the reply to learn."""

import functools
import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import dspy
from dspy import lm15
from pydantic import TypeAdapter

from kit import progress
from kit.bridge.chat_site import ChatSite
from kit.bridge.tuning import without_personal_data
from kit.evaluation.labelled_demos import targets_of
from kit.evaluation.metric import Metric
from kit.evaluation.program import GraphProgram
from kit.evaluation.rows import Row, inputs_of
from kit.evaluation.run_row import run_row
from kit.models.local.finetuning import Chat
from kit.models.local.grammar import fits
from kit.optimize.finetune.requests import Asked, Requests
from kit.private.dspy.calls import chat_body
from kit.values import plain


class Chats:
    """`models` has the model to train for each call site. With `skip_reasoning`, a label needs none before it."""

    def __init__(
        self, student: GraphProgram, models: Mapping[str, dspy.BaseLM], metric: Metric | None, skip_reasoning: bool
    ) -> None:
        self._student, self._metric, self._skip_reasoning = student, metric, skip_reasoning
        self._sites: dict[str, Any] = {site.name: site for site in student.sites if site.name in models}
        self._requests = {name: Requests(lm) for name, lm in models.items()}
        self._tunings = student.binding().tunings
        self._chats: dict[str, list[Chat]] = {name: [] for name in models}
        self.labelled: Counter[str] = Counter()
        self.without_reasoning: set[str] = set()

    def add_labels(self, examples: Sequence[dspy.Example]) -> Iterator[dspy.Example]:
        """For a graph that makes one call a row, which is run only as far as that. Yields the rows that lack one."""
        [site] = self._sites.values()
        with progress.bar("reading labels", len(examples)) as bar:
            for example in examples:
                label = self._label(site, site.signature(), example)
                run = functools.partial(run_row, self._student, inputs_of(example))
                asked = self._requests[site.name].first_in(run) if label else None
                if not self._add(site, asked, label, is_label=True):
                    yield example
                bar.update()

    def add_run(self, run: Row, passed: bool) -> None:
        """A failed run still shows what each call site was asked, and the labels may say what it should have said."""
        assert run.outcome
        counted = {id(call.outputs) for call in run.outcome.calls}
        for name, site in self._sites.items():
            entries = [entry for entry in run.outcome.observed if entry.site.name == name]
            is_chat = isinstance(site, ChatSite)
            for entry in entries:
                signature = None if is_chat else entry.call.signature
                own = entry.results[0] if passed and entry.results and id(entry.results[0]) in counted else None
                takes_label = (entry is entries[0] and own is None) if is_chat else len(entries) == 1
                label = self._label(site, signature, run.example) if takes_label else None
                if label is None and own is None:
                    continue
                asked = self._requests[name].in_place_of(entry.call, site, self._tunings[name])
                if not (label and self._add(site, asked, label, is_label=True)) and own is not None:
                    self._add(site, asked, dict(own.items()), is_label=False)

    def of(self, name: str) -> list[Chat]:
        """With made-up values for personal data, apart from what the source itself says."""
        chats, site = self._chats[name], self._sites[name]
        if self._student.options.keep_personal_data or not chats:
            return chats
        fields = [info.json_schema_extra for info in site.signature().fields.values()]
        keep = str([*site.description().values(), *fields, *_in_every_system_message(chats)])
        return [chat | {"messages": without_personal_data(chat["messages"], keep)} for chat in chats]

    def _label(self, site: Any, signature: Any, example: dspy.Example) -> dict[str, Any] | None:
        if self._student.options.user is not None:  # A conversation's label says how it should end.
            return None
        if isinstance(site, ChatSite):
            demo = site.labelled_demo and site.labelled_demo(example)
            return demo and {"reply": demo["reply"]}
        given = dict(example.labels().items())
        for target in targets_of(self._metric, example):
            given[str(target.field).rpartition(".")[2]] = target.label if target.single is None else target.single
        outputs = {name: value for name in signature.output_fields if (value := given.get(name)) is not None}
        if outputs and self._skip_reasoning and signature.output_fields.keys() - outputs.keys() == {"reasoning"}:
            outputs["reasoning"] = ""
        try:
            return {name: _as_type(outputs[name], info.annotation) for name, info in signature.output_fields.items()}
        except KeyError, TypeError, ValueError:
            return None

    def _add(self, site: Any, asked: Asked | None, outputs: Any, is_label: bool) -> bool:
        if asked is None:
            return False
        chat = chat_body(request := asked.request)
        if isinstance(site, ChatSite):
            turn = _chat_turn(outputs["reply"], chat, site.schema)
        elif request.tools:
            calls = next((value for value in outputs.values() if isinstance(value, dspy.ToolCalls)), None)
            turn = calls and {"tool_calls": [{"name": call.name, "args": call.args} for call in calls.tool_calls]}
        else:
            turn = {"content": asked.reply(outputs)}
        if not (turn and (turn.get("content") or turn.get("tool_calls"))) or not _is_allowed(turn, request):
            return False
        chat["messages"] = [*chat["messages"], _as_message(turn, len(chat["messages"]))]
        self._chats[site.name].append(chat | {"call_site": site.name})
        self.labelled[site.name] += is_label
        if is_label and outputs.get("reasoning") == "":
            self.without_reasoning.add(site.name)
        return True


def _as_type(label: Any, annotation: Any) -> Any:
    if annotation in (str, dspy.Reasoning) and isinstance(label, str | int | float):
        return str(label)
    return TypeAdapter(annotation).validate_python(label)


def _chat_turn(reply: Any, chat: Chat, schema_name: str | None) -> dict[str, Any] | None:
    if isinstance(reply, str):
        return {"content": reply}
    if not schema_name:
        return reply
    if tools := chat.get("tools"):
        return {"tool_calls": [{"name": tools[0]["function"]["name"], "args": reply}]}
    schema = chat.get("response_format", {}).get("json_schema", {}).get("schema", {})
    in_order = {name: reply[name] for name in schema.get("properties", ()) if name in reply} | reply
    return {"content": json.dumps(plain(in_order), ensure_ascii=False)} if fits(reply, schema) else None


def _is_allowed(turn: dict[str, Any], request: lm15.Request) -> bool:
    """A label may name a tool that this call is not offered, or leave out an argument that it needs."""
    schemas = {tool.name: tool.parameters for tool in request.tools}
    return all(c["name"] in schemas and fits(plain(c["args"]), schemas[c["name"]]) for c in turn.get("tool_calls", ()))


def _as_message(turn: dict[str, Any], place: int) -> dict[str, Any]:
    def calls() -> Iterator[dict[str, Any]]:
        for index, call in enumerate(turn["tool_calls"]):
            function = {"name": call["name"], "arguments": json.dumps(plain(call["args"]), ensure_ascii=False)}
            yield {"id": f"call_{place}_{index}", "type": "function", "function": function}

    message = {"role": "assistant", "content": turn.get("content")}
    return message | {"tool_calls": list(calls())} if turn.get("tool_calls") else message


def _in_every_system_message(chats: Sequence[Chat]) -> list[str]:
    """These lines are the author's, and a trained model knows its prompt by them."""
    systems = ([m["content"] for m in chat["messages"] if m["role"] == "system"] for chat in chats)
    lines = [set("\n".join(map(str, texts)).split("\n")) for texts in systems]
    return sorted(set.intersection(*lines)) if len(chats) > 1 else []
