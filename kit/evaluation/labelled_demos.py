"""Demos for a chat model's call site from labels alone, where its prompt and its reply can be told from the row."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import dspy

from kit.bridge.chat_site import ChatSite
from kit.bridge.chat_template import texts_in
from kit.bridge.outcome import Outcome
from kit.bridge.tuning import Demo
from kit.evaluation import graders
from kit.evaluation.graders.base import Target
from kit.evaluation.graders.fields import MISSING, lookup
from kit.evaluation.metric import Metric
from kit.evaluation.rows import inputs_of
from kit.evaluation.traces.columns import labels_of
from kit.values import plain

Probe = tuple[dspy.Example, Outcome]


class _Seen(NamedTuple):
    """A row's last call at the site, and the state that it ended in."""

    reply: Any
    had_steps: bool
    state: Any


def labeller(site: ChatSite, probes: Sequence[Probe], metric: Metric | None) -> Callable[[Any], Demo | None] | None:
    """What makes a demo of a row, learnt from the rows that discovery ran."""
    patterns: Counter[tuple[str, ...]] = Counter()
    seen = []
    for example, outcome in probes:
        if calls := [call for call in outcome.observed if call.site is site]:
            patterns[_pattern(site.inputs_of(calls[0].call), example)] += 1
            if (last := calls[-1]).results:
                seen.append(_Seen(last.results[0]["reply"], bool(last.inputs["steps"]), outcome.prediction))
    pattern, count = max(patterns.items(), key=lambda item: item[1], default=((), 0))
    # Text that differs between rows and comes from none of them, such as a search's results, cannot be supplied.
    if len(pattern) < 2 or (count < 2 and patterns.total() > 1):
        return None
    targets = {target.field for example, _ in probes for target in targets_of(metric, example)} - {None}
    keys = {field: key for field in targets if field and (key := _key_in_reply(field, seen)) is not None}
    wrap = _wrapper(site, seen)
    most_texts = max(len(dict(texts_in(inputs_of(example)))) for example, _ in probes)  # More is a longer conversation.

    def demo(example: dspy.Example) -> Demo | None:
        texts, labels = dict(texts_in(inputs_of(example))), targets_of(metric, example)
        if not texts.keys() >= set(pattern[1::2]) or len(texts) > most_texts:
            return None
        request = "".join(texts[part] if index % 2 else part for index, part in enumerate(pattern))
        fields = {keys[t.field]: plain(t.label if t.single is None else t.single) for t in labels if t.field in keys}
        reply = _first_call(site, labels) or (_as_text(fields[""]) if "" in fields else fields and wrap(fields))
        return {"request": request, "steps": [], "reply": reply} if reply else None

    return demo


def targets_of(metric: Metric | None, example: dspy.Example) -> list[Target]:
    """A metric of the user's own does not say what it wants, so a column is then taken for the key of its name."""
    named = graders.targets(metric, example) if metric else []
    return named or [Target(name, label) for name, label in labels_of(example).items() if label is not None]


def _pattern(inputs: dict[str, Any], example: dspy.Example) -> tuple[str, ...]:
    """The request's own text, with the paths of the row's values between."""
    paths = {text: path for path, text in texts_in(inputs_of(example))}
    if not paths or inputs["steps"] or not isinstance(request := inputs["request"], str):
        return ()
    values = "|".join(map(re.escape, sorted(paths, key=len, reverse=True)))
    parts = re.split(rf"(?<![^\W_])({values})(?![^\W_])", request)
    return tuple(paths[part] if index % 2 else part for index, part in enumerate(parts))


def _first_call(site: ChatSite, labels: list[Target]) -> dict[str, Any] | None:
    """Later calls would depend on its result."""
    calls = (target.label[0] for target in labels if target.field is None and target.label)
    call = next((call for call in calls if call.args is not None and call.name in site.tools), None)
    return call and {"tool_calls": [{"name": call.name, "args": plain(call.args)}]}


def _key_in_reply(field: str, seen: list[_Seen]) -> str | None:
    """The field of the reply that ends up under this path of the state, or "" for its whole text."""
    finished = [each for each in seen if each.state is not None]
    if any(each.had_steps for each in finished):  # A demo without them would teach an agent to skip its tools.
        return None
    votes = Counter(key for each in finished for key in _keys_holding(each.reply, _graded(each.state, field)))
    name = field.rpartition(".")[2]
    backed = [key for key, count in votes.items() if 2 * count >= len(finished)]
    if name in backed or (not finished and any(name in (_fields(each.reply) or ()) for each in seen)):
        return name
    return backed[0] if len(backed) == 1 else None


def _keys_holding(reply: Any, value: Any) -> Iterator[str]:
    if value is MISSING:
        return
    if isinstance(reply, str) and _bare(reply) == _bare(_as_text(value)):
        yield ""
    else:
        yield from (key for key, item in (_fields(reply) or {}).items() if plain(item) == value)


def _graded(state: Any, field: str) -> Any:
    value = lookup(state, field)
    last = value[-1] if isinstance(value, list) and value else value
    return value if value is MISSING else str(last.text) if hasattr(last, "content_blocks") else plain(value)


def _fields(reply: Any) -> dict[str, Any] | None:
    with suppress(ValueError):
        reply = json.loads(reply) if isinstance(reply, str) else reply
    if isinstance(reply, dict) and isinstance(calls := reply.get("tool_calls"), list):
        return calls[0]["args"] if len(calls) == 1 else None
    return reply if isinstance(reply, dict) else None


def _wrapper(site: ChatSite, seen: list[_Seen]) -> Callable[[dict[str, Any]], Any]:
    """Puts fields in the form that the site's replies have."""
    names = [each.reply["tool_calls"][0]["name"] for each in seen if not site.schema and isinstance(each.reply, dict)]
    if names:
        return lambda fields: {"tool_calls": [{"name": Counter(names).most_common(1)[0][0], "args": fields}]}
    return dict if site.schema else _as_text


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _bare(text: str) -> str:
    return text.strip(" \n\t.\"'*`").casefold()
