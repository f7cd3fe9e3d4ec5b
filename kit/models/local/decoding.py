"""Writing one reply.

An object is written field by field. Its keys are then read rather than generated, which is faster, and a field that
runs on can be ended without losing the fields after it.
"""

import json
import re
from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from typing import Any

from dspy import lm15
from pydantic_core import from_json

from kit.models.local import grammar
from kit.models.local.grammar import Schema
from kit.models.local.server import Server

_LEAST_FIELD_TOKENS = 16
_MOST_BOUNDED_TOKENS = 1024
_PLAIN_OBJECT = {"type", "title", "description", "properties", "required", "additionalProperties", "$defs"}
_WHOLE_CHARACTERS = re.compile(r'(?:[^"\\]|\\.)*')


class Reply:
    """Its methods yield the text as it comes, and empty strings while there is only progress to report."""

    def __init__(self, server: Server, prompt: str, sampling: dict[str, Any], max_tokens: int) -> None:
        self._server, self.prompt, self._sampling, self.max_tokens = server, prompt, sampling, max_tokens
        self.text = ""
        self.cut_short = False
        self._first: dict[str, Any] = {}
        self._generated = 0
        self._stopped_at = ""

    @property
    def usage(self) -> lm15.Usage:
        inputs = self._first["tokens_evaluated"]
        reused = inputs - self._first["timings"]["prompt_n"]
        return lm15.Usage(input_tokens=inputs, output_tokens=self._generated, cache_read_tokens=reused)

    def write_text(self, stop: list[str], no_json: bool = False) -> Iterator[str]:
        constraints = {"grammar": grammar.PROSE} if no_json else {}
        for piece in self._generate(self.max_tokens, stop=stop, **constraints):
            yield self.add(piece)

    def would_begin_with(self, start: str) -> bool:
        """Whether the model, left free, would write this next."""
        token, self.cut_short = "".join(self._generate(1)), False
        return token.lstrip().startswith(start)

    def draft(self) -> Generator[str]:
        """What the model writes when left free. It is no part of the reply."""
        yield from self._generate(self.max_tokens)

    def write_json(self, schema: Schema) -> Iterator[str]:
        definitions, fields = schema.get("$defs", {}), list(schema.get("properties", {}).items())
        if not fields:
            yield from self.write_value(schema, definitions, "", self.max_tokens)
        for index, (name, field) in enumerate(fields):
            later = len(fields) - index - 1
            closer = "," if later else "}"
            limit = max(_LEAST_FIELD_TOKENS, self.max_tokens - self._generated - 2 * _LEAST_FIELD_TOKENS * later)
            yield self.add((" " if index else "{") + json.dumps(name, ensure_ascii=False) + ":")
            if grammar.is_free_text(field):
                yield self.add(' "')
                yield from self._write_string(closer, limit)
            elif labels := grammar.labels_of(field):
                yield self.add(' "')
                yield from self.write_label(labels, closer)
            else:
                yield from self.write_value(field, definitions, closer, limit)

    def _write_string(self, closer: str, limit: int) -> Iterator[str]:
        # Stopping at the closing quote saves the pass through the model that would only say "the end".
        ending, last_token = '"' + closer, self._generated + limit
        while self._generated < last_token:
            pending = ""
            for piece in self._generate(
                last_token - self._generated, grammar=grammar.text_grammar(closer), stop=[ending]
            ):
                pending += piece
                whole = _WHOLE_CHARACTERS.match(pending)
                assert whole
                pending = pending[whole.end() :]  # half an escape
                yield self.add(whole[0])
            if pending != "\\" or not self._stopped_at:
                break
            yield self.add(pending + ending)  # that quote was escaped, so the string goes on
        yield self.add(ending)

    def write_label(self, labels: list[str], closer: str) -> Iterator[str]:
        endings = tuple(json.dumps(label, ensure_ascii=False)[1:] + closer for label in labels)
        giveaways = grammar.giveaways(endings)
        text = ""
        for piece in self._generate(-1, grammar=grammar.choice_grammar(endings), stop=list(giveaways)):
            text += piece
            yield ""
        yield self.add(giveaways.get(self._stopped_at, text))

    def write_arguments(self, schema: Schema, closer: str) -> Iterator[str]:
        """An object whose keys come in the model's own order.

        A grammar for the whole would fix the order, and a model that began with a later key would lose the earlier.
        """
        definitions, left = schema.get("$defs", {}), dict(schema.get("properties", {}))
        is_plain = schema.get("additionalProperties") is False and schema.keys() <= _PLAIN_OBJECT
        if len(left) < 2 or not is_plain or not all(isinstance(field, dict) for field in left.values()):
            yield from self.write_value(schema, definitions, closer, self.max_tokens)
            return
        required, opening, end = set(schema.get("required", ())), ' {"', "}" + closer
        if not required:
            start = "".join(self._generate(-1, grammar=grammar.choice_grammar((opening, " {" + end)), stop=[opening]))
            if start.endswith(end):
                yield self.add(start)
                return
        while opening:
            yield self.add(opening)
            before = len(self.text)
            if len(left) > 1:
                yield from self.write_label(list(left), ":")
            else:
                yield self.add(json.dumps(*left, ensure_ascii=False)[1:] + ":")
            field = left.pop(json.loads('"' + self.text[before:-1]))
            closers = [","] * bool(left) + [end] * required.isdisjoint(left)
            limit = max(_LEAST_FIELD_TOKENS, self.max_tokens - self._generated)
            yield from self.write_value(field, definitions, closers, limit)
            opening = ' "' if self.text.endswith(",") else ""

    def write_value(self, schema: Schema, definitions: Schema, closer: str | list[str], limit: int) -> Iterator[str]:
        """Of several closers, the model chooses."""
        closers = [closer] if isinstance(closer, str) else closer
        for short, tokens in [(False, limit), (True, max(limit, _MOST_BOUNDED_TOKENS))]:
            text = ""
            for piece in self._generate(
                tokens, grammar=grammar.value_grammar(schema, definitions, *closers, short=short)
            ):
                text += piece
                yield ""
            ending = next((each for each in closers if text.endswith(each)), closers[-1])
            with suppress(ValueError):
                value = _finished(text, ending, schema)
                break
        else:
            value = from_json(text, allow_partial="trailing-strings")  # an open mapping that never ends
        yield self.add(" " + json.dumps(value, ensure_ascii=False) + ending)

    def add(self, piece: str) -> str:
        self.text += piece
        return piece

    def _generate(self, limit: int, **constraints: Any) -> Iterator[str]:
        body = {"prompt": self.prompt + self.text, "n_predict": limit, "return_progress": True}
        with closing(self._server.stream("/completion", body | self._sampling | constraints)) as events:
            for event in events:
                yield event["content"]
                if event["stop"]:
                    self._first = self._first or event
                    self._generated += event["tokens_predicted"]
                    self._stopped_at = event["stopping_word"]
                    self.cut_short |= event["stop_type"] == "limit"
                    return
        raise lm15.TransportError("llama.cpp stopped before the reply was finished.")


def _finished(text: str, closer: str, schema: Schema) -> Any:
    """The value if it is whole, or the whole items of a list that ran on. Otherwise a ValueError."""
    for whole in (text.removesuffix(closer), text):
        with suppress(ValueError):
            return from_json(whole)
    if schema.get("type") == "array" and "prefixItems" not in schema:
        items = from_json(text, allow_partial="trailing-strings")[:-1]
        if len(items) >= max(1, schema.get("minItems", 0)):
            return items
    raise ValueError("The value ran on.")
