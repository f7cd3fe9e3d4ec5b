"""Lets the minis, and code written by hand, call the model that DSPy is configured with."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import batched
from typing import Any, Literal, get_args, get_origin

import dspy

from evals.versus.mini_format import TagFormat, description
from kit.mini import modules, signatures
from kit.models.meter import meter
from kit.models.short import ShortAdapter
from kit.private.dspy.adapters import adapter_for


class _Verbatim(dspy.Adapter):
    """Formats nothing and parses nothing."""

    def __init__(self, system: str) -> None:
        super().__init__()
        self.system = system

    def format_system_message(self, signature: Any) -> str:
        return self.system

    def format_user_message_content(self, signature: Any, inputs: dict[str, Any], **_: Any) -> str:
        return inputs["user"]

    def format_assistant_message_content(self, signature: Any, outputs: dict[str, Any], **_: Any) -> str:
        return outputs["text"]

    def parse(self, signature: Any, completion: str) -> dict[str, Any]:
        return {"text": completion}


_TURN = dspy.Signature("user -> text")


def complete(messages: list[dict[str, Any]], **options: Any) -> modules.Reply:
    system, *turns, question = (message["content"] for message in messages)
    demos = [{"user": user, "text": text} for user, text in batched(turns, 2, strict=True)]
    with meter() as used:
        try:
            [reply] = _Verbatim(system)(dspy.settings.lm, options, _TURN, demos, {"user": question})
        except dspy.AdapterParseError:  # DSPy's word for an empty reply, which the caller should judge for itself.
            reply = {"text": ""}
    return modules.Reply(reply["text"], used.usage.total.input_tokens or 0, used.usage.total.output_tokens or 0)


def wants_short_prompts() -> bool:
    return isinstance(adapter_for(dspy.settings.lm), ShortAdapter)


@contextmanager
def on_the_minis(retries: bool = True) -> Iterator[None]:
    """Give the minis DSPy's current model, and give both the same format: the minis' own, or a small model's."""
    mini: signatures.Adapter = signatures.ShortAdapter()
    real = dspy.settings.adapter
    if not wants_short_prompts():
        mini, real = signatures.XMLAdapter(), TagFormat(retries)
    if not retries:
        mini.fallback = None
    with modules.context(lm=modules.LM(dspy.settings.lm.model, complete), adapter=mini), dspy.context(adapter=real):
        yield


def mini_signature(signature: Any) -> signatures.Signature:
    """The same fields and instructions, so that the examples' wording is written once."""

    def field(name: str, info: Any) -> signatures.Field:
        if get_origin(info.annotation) is Literal:
            return signatures.Field(name, str, description(name, info), get_args(info.annotation))
        return signatures.Field(name, info.annotation, description(name, info))

    inputs, outputs = (
        tuple(map(field, side, side.values(), strict=True))
        for side in (signature.input_fields, signature.output_fields)
    )
    return signatures.Signature(inputs, outputs, signature.instructions)
