"""Multi-hop question answering with no framework: two prompts, two parsers and a function.

This is all that is sent to the model. What it cannot do is find its own demos: here they are handed to it.
"""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

Demos = Sequence[Mapping[str, str]]
TASKS = {
    "name": "Name the person or place in the context that must be looked up next.",
    "answer": "Answer the question from the context.",
}


def answer(question: str, search: Callable[..., list[str]], ask: Callable[..., str], demos: Mapping[str, Demos]) -> str:
    found = search(question)
    name = ask("name", {"context": "\n".join(found), "question": question}, demos["name"])
    found += search(name, skip=found)
    return ask("answer", {"context": "\n".join(found), "question": question}, demos["answer"])


def ask_in_xml(complete: Callable[..., Any], output: str, inputs: Mapping[str, str], demos: Demos) -> str:
    def tags(values: Mapping[str, str], *names: str) -> str:
        return "\n".join(f"<{name}>{values[name]}</{name}>" for name in names if name in values)

    system = (
        f"{TASKS[output]}\n\nYou read:\n- context (text)\n- question (text)\n\nYou write:\n- {output} (text)\n\n"
        "Put each thing that you write between tags with its name, as in <colour>red</colour>."
    )
    turns = []
    for demo in _usable(demos, output):
        note = "" if "context" in demo else "(This example leaves some fields out.)\n"
        turns += [note + tags(demo, "context", "question"), tags(demo, output)]
    turns.append(tags(inputs, "context", "question"))
    [value] = re.findall(f"<{output}>(.*?)</{output}>", complete(_chat(system, turns)).text, re.DOTALL)
    return value.strip()


def ask_briefly(complete: Callable[..., Any], output: str, inputs: Mapping[str, str], demos: Demos) -> str:
    """For a small model, whose server holds it to a schema."""

    def lines(values: Mapping[str, str]) -> str:
        return "\n".join(f"{name}: {values[name]}" for name in ("context", "question") if name in values)

    turns = []
    for demo in _usable(demos, output):
        turns += [lines(demo), json.dumps({output: demo[output]}, ensure_ascii=False)]
    fields = {output: {"type": "string"}}
    schema = {"type": "object", "properties": fields, "required": [output], "additionalProperties": False}
    shape = {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}
    return json.loads(complete(_chat(TASKS[output], [*turns, lines(inputs)]), response_format=shape).text)[output]


def _usable(demos: Demos, output: str) -> Demos:
    return sorted((demo for demo in demos if output in demo), key=lambda demo: "context" in demo)


def _chat(system: str, turns: list[str]) -> list[dict[str, str]]:
    chat = [{"role": "assistant" if n % 2 else "user", "content": text} for n, text in enumerate(turns)]
    return [{"role": "system", "content": system}, *chat]
