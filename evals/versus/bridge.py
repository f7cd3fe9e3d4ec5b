"""Lets the minis, and code written by hand, call the model that DSPy is configured with."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal, get_args, get_origin

import dspy
from dspy import lm15

from kit.mini import modules, signatures
from kit.models.meter import meter
from kit.models.short import ShortAdapter
from kit.private.dspy.adapters import adapter_for


class _Verbatim(dspy.Adapter):
    """Formats nothing and parses nothing."""

    def format(self, signature: Any, demos: Any, inputs: dict[str, Any]) -> Any:
        system, *turns = inputs["messages"]
        messages = tuple(getattr(lm15.Message, turn["role"])(turn["content"]) for turn in turns)
        return dspy.adapters.Prompt(system=system["content"], messages=messages)

    def parse(self, signature: Any, completion: str) -> dict[str, Any]:
        return {"text": completion}


_MESSAGES_TO_TEXT = dspy.Signature("messages -> text")


def complete(messages: list[dict[str, Any]], **options: Any) -> modules.Reply:
    with meter() as used:
        try:
            [reply] = _Verbatim()(dspy.settings.lm, options, _MESSAGES_TO_TEXT, [], {"messages": messages})
        except dspy.AdapterParseError:  # DSPy's word for an empty reply, which the caller should judge for itself.
            reply = {"text": ""}
    return modules.Reply(reply["text"], used.usage.total.input_tokens or 0, used.usage.total.output_tokens or 0)


def wants_short_prompts() -> bool:
    return isinstance(adapter_for(dspy.settings.lm), ShortAdapter)


@contextmanager
def on_the_minis() -> Iterator[None]:
    """Give the minis DSPy's current model, and their own version of its prompt format."""
    adapter = signatures.ShortAdapter() if wants_short_prompts() else signatures.XMLAdapter()
    if not getattr(dspy.settings.adapter, "use_json_adapter_fallback", True):
        adapter.fallback = None
    with modules.context(lm=modules.LM(dspy.settings.lm.model, complete), adapter=adapter):
        yield


def mini_signature(signature: Any) -> signatures.Signature:
    """The same fields and instructions, so that the examples' wording is written once."""

    def field(name: str, info: Any) -> signatures.Field:
        description = info.json_schema_extra["desc"].replace(f"${{{name}}}", "")
        if get_origin(info.annotation) is Literal:
            return signatures.Field(name, str, description, choices=get_args(info.annotation))
        return signatures.Field(name, info.annotation, description)

    inputs, outputs = (
        tuple(map(field, side, side.values(), strict=True))
        for side in (signature.input_fields, signature.output_fields)
    )
    return signatures.Signature(inputs, outputs, signature.instructions)
