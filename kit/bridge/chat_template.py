"""Learning which parts of a chat prompt stay the same from row to row, so that a demo carries only the rest."""

import datetime
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from langchain_core.messages import BaseMessage

SHORTEST_INSTRUCTION = 40  # Characters. Less than this beside a value is its caption, which a demo should keep.
_CLOCK = r"\b\d\d?:\d\d(?::\d\d(?:\.\d+)?)?"
_MOMENT = re.compile(rf"\d{{4}}-\d\d-\d\d(?:[T ]{_CLOCK[2:]})?|{_CLOCK}")
_SPEAKERS = {"human": "User", "ai": "Assistant", "tool": "Tool result"}

Line = tuple[str, str]  # Its message's type, and its text.


class Sample(NamedTuple):
    prompt: Sequence[BaseMessage]
    row_texts: list[str]  # What the row itself put into the run.


class Template:
    def __init__(self, samples: Sequence[Sample]) -> None:
        fixed = [{_timeless(line) for line in _lines(s.prompt) if not _is_from_row(line, s)} for s in samples]
        self._constant = set.intersection(*fixed)
        rests = [self._rest(sample.prompt) for sample in samples]
        # An instruction and a value often share a line.
        edges = [[lines[end][1] if lines else "" for lines in rests] for end in (0, -1)]
        self._opening = _shared_start(edges[0], samples)
        self._closing = _shared_start([text[::-1] for text in edges[1]], samples, backwards=True)[::-1]
        first = samples[0].prompt
        constant = [text for role, text in _lines(first) if _timeless((role, text)) in self._constant]
        # Without today's date, which an optimizer would copy into its guidance.
        year = str(datetime.date.today().year)
        texts = (*constant, self._opening, self._closing)
        self.instructions = "\n".join(t.strip() for t in texts if t.strip() and year not in t and not _MOMENT.search(t))
        systems = {tuple(str(m.text) for m in sample.prompt if m.type == "system") for sample in samples}
        self.system_varies = len(systems) > 1 or any(role == "system" for role, _ in rests[0])

    @property
    def constant_lines(self) -> list[str]:
        return [text for _, text in self._constant if text.strip()]

    def request(self, prompt: Sequence[BaseMessage]) -> Any:
        """What varies, as one message's content."""
        lines = self._rest(prompt) or [line for line in _lines(prompt[-1:]) if line[1].strip()]
        is_dialogue = any(role in ("ai", "tool") for role, _ in lines)
        texts, speaker = [], None
        for role, text in lines:
            texts.append(
                f"{_SPEAKERS[role]}: {text}" if is_dialogue and role != speaker and role in _SPEAKERS else text
            )
            speaker = role
        text = "\n".join(texts).removeprefix(self._opening).removesuffix(self._closing).strip()
        media = [block for message in prompt if message.type == "human" for block in _media(message)]
        return [*([{"type": "text", "text": text}] if text else []), *media] if media else text

    def _rest(self, prompt: Sequence[BaseMessage]) -> list[Line]:
        return [line for line in _lines(prompt) if line[1].strip() and _timeless(line) not in self._constant]


def texts_in(value: Any, path: str = "") -> Iterator[tuple[str, str]]:
    """Each text and number in a row's inputs, under its path."""
    if isinstance(value, BaseMessage):
        yield path, str(value.text)
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from texts_in(item, f"{path}.{key}") if key not in ("role", "type") else ()
    elif isinstance(value, list | tuple):
        is_turn = len(value) == 2 and value[0] in ("user", "human", "assistant", "ai", "system")
        for index, item in enumerate(value[is_turn:]):
            yield from texts_in(item, f"{path}.{index}")
    elif isinstance(value, str | int | float) and str(value).strip():
        yield path, str(value).strip()


def _lines(prompt: Sequence[BaseMessage]) -> list[Line]:
    return [(message.type, line) for message in prompt for line in str(message.text).splitlines()]


def _media(message: BaseMessage) -> list[Any]:
    blocks = () if isinstance(message.content, str) else message.content_blocks
    return [{k: v for k, v in block.items() if k != "id"} for block in blocks if block["type"] != "text"]


def _timeless(line: Line) -> Line:
    return line[0], _MOMENT.sub("", line[1])


def _is_from_row(line: Line, sample: Sample) -> bool:
    """Rows may share a line, and one row alone shows nothing of what varies."""
    text = line[1].strip()
    return bool(text) and any(text in own.splitlines() or (len(own) > 3 and own in text) for own in sample.row_texts)


def _shared_start(texts: list[str], samples: Sequence[Sample], backwards: bool = False) -> str:
    """The whole words that all the texts begin with, up to anything that a row supplied."""
    shared = os.path.commonprefix(texts) if len(set(texts)) > 1 else ""  # noqa: RUF071
    for text, sample in zip(texts, samples, strict=True):
        for own in (line for whole in sample.row_texts for line in whole.splitlines() if len(line) > 3):
            found = text.find(own[::-1] if backwards else own)
            shared = shared[:found] if found >= 0 else shared
    shared = shared[: shared.rfind(" ") + 1]
    return shared if len(shared) >= SHORTEST_INSTRUCTION else ""
