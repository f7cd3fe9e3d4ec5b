"""The text that a trained model has learnt by heart, and so is not sent.

The model's file lists that text by digest. A prompt that holds all of it loses it, and any other is sent in full.
"""

import datetime
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pydantic import BaseModel

from kit.values import digest

Messages = list[dict[str, str]]

SHORTEST_INSTRUCTION = 40  # Characters. A shorter line beside the inputs is their caption.

_NAMES = """January February March April May June July August September October November December
    Monday Tuesday Wednesday Thursday Friday Saturday Sunday""".split()  # noqa: SIM905
_NAME = "|".join([*_NAMES, *(name[:3] for name in _NAMES)])
_PART = rf"(?:(?:{_NAME})\b|\d+(?:st|nd|rd|th|Z)?|[AaPp][Mm]\b)"
_RUN_OF_PARTS = re.compile(rf"\b{_PART}(?:[, ./:T+-]{{1,2}}{_PART})*")
_IS_A_MOMENT = re.compile(rf"{_NAME}|\d{{4}}|\d:\d\d|\d/\d+/\d")
_SAYS_NOW = re.compile(r"\b(?:today|now|current\w*|system time)\b[^.!?\d]{0,24}$|^\W*(?:date|time)\W*$", re.IGNORECASE)
_MOST_MOMENTS = 8


class _Piece(NamedTuple):
    """A line of a message."""

    message: int
    role: str
    text: str

    def key(self) -> str:
        return digest([self.role, undated(self.text)], 12)

    def may_have(self, key: str) -> bool:
        """Which of its dates was then today's is not known, so each is tried."""
        moments = _moments(self.text)
        texts = (_masked(self.text, some) for some in ([], moments, *([each] for each in moments[:_MOST_MOMENTS])))
        return any(key == digest([self.role, text], 12) for text in texts)


class KnownPrompt(BaseModel):
    """What one call site sent every time."""

    keys: list[str]
    is_whole_system: bool  # If so, any other line in the system message is an edit.

    @classmethod
    def learn(cls, chats: Sequence[Messages]) -> KnownPrompt:
        prompts = [chat[:-1] for chat in chats]
        pieces = [list(_pieces(messages)) for messages in prompts]
        constant = Counter(piece[1:] for piece in pieces[0])
        for each in pieces[1:]:
            constant &= Counter(piece[1:] for piece in each)
        needs_today = any(map(_works_out_a_date, chats))
        # Turns that open every prompt are demos. In the first that differs, a long line is an instruction.
        request = _first_that_differs(prompts)
        keys = []
        for piece in pieces[0]:
            is_fixed = piece.role == "system" or piece.message < request
            is_fixed |= piece.message == request and len(piece.text) >= SHORTEST_INSTRUCTION
            if is_fixed and constant[piece[1:]] and not (needs_today and undated(piece.text) != piece.text):
                constant[piece[1:]] -= 1
                keys.append(piece.key())
        known = cls(keys=keys, is_whole_system=False)
        known.is_whole_system = all((rest := known.rest(each)) is not None and not _system(rest) for each in pieces)
        return known

    def rest(self, pieces: Sequence[_Piece]) -> list[_Piece] | None:
        """What is left without this prompt's text, or None if that is not all there."""
        rest, found = [], 0
        for piece in pieces:
            if found < len(self.keys) and piece.may_have(self.keys[found]):
                found += 1
            else:
                rest.append(piece)
        return None if found < len(self.keys) or (self.is_whole_system and _system(rest)) else rest


def shortened(messages: Messages, known: Sequence[KnownPrompt]) -> Messages | None:
    """None for a prompt that the model was not trained on."""
    pieces = list(_pieces(messages))
    for number, prompt in sorted(enumerate(known, 1), key=lambda pair: -len(pair[1].keys)):
        if (rest := prompt.rest(pieces)) is None:
            continue
        if not prompt.keys:
            return messages
        lines: dict[int, list[str]] = {}
        for piece in rest:
            lines.setdefault(piece.message, []).append(piece.text)
        system = lines.pop(0, []) if messages[0]["role"] == "system" else []
        lines.setdefault(len(messages) - 1, [])
        # A system message, even if empty, or the chat template would put in a longer one.
        opening = {"role": "system", "content": "\n".join([f"Task {number}"] * (len(known) > 1) + system)}
        return [opening, *({"role": messages[i]["role"], "content": "\n".join(each)} for i, each in lines.items())]
    return None


def _pieces(messages: Messages) -> Iterator[_Piece]:
    for index, message in enumerate(messages):
        yield from (_Piece(index, message["role"], line) for line in message["content"].split("\n"))


def _first_that_differs(prompts: Sequence[Messages]) -> int:
    for index, (first, *others) in enumerate(zip(*prompts, strict=False)):
        if first["role"] != "system" and any(other != first for other in others):
            return index
    return -1


def _system(pieces: Sequence[_Piece]) -> bool:
    return any(piece.role == "system" for piece in pieces)


def undated(line: str) -> str:
    """Without today's date or the time now, whose change is no edit. Opening hours and deadlines stay."""
    moments = _moments(line)
    current = [moment for moment in moments if _is_now(moment)]
    return _masked(line, moments if len(current) > 1 else current)


def _moments(text: str) -> list[re.Match[str]]:
    return [run for run in _RUN_OF_PARTS.finditer(text) if _IS_A_MOMENT.search(run[0])]


def _is_now(moment: re.Match[str]) -> bool:
    if _SAYS_NOW.search(moment.string[: moment.start()]):
        return True
    numbers = set(map(int, re.findall(r"\d{1,4}", moment[0])))
    days = (datetime.date.today() + datetime.timedelta(days) for days in (-1, 0, 1))  # In any time zone.
    return any(day.day in numbers and {day.year, day.year % 100} & numbers for day in days)


def _masked(text: str, moments: Sequence[re.Match[str]]) -> str:
    for moment in reversed(moments):
        text = f"{text[: moment.start()]}<now>{text[moment.end() :]}"
    return text


def _works_out_a_date(chat: Messages) -> bool:
    """Whether the reply has a date that it did not copy from the request, as when "tomorrow" becomes one."""
    given = "\n".join(turn["content"] for turn in chat[:-1] if turn["role"] != "system")
    return any(moment[0] not in given for moment in _moments(chat[-1]["content"]))
