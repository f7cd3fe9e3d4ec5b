"""Long results, kept out of the prompt behind a preview and a handle."""

import threading
from typing import Any

import dspy
from cachetools import LRUCache
from langchain_core.messages.tool import ToolOutputMixin

from kit.private.langgraph.tasks import current_task
from kit.runtime.records import records_of
from kit.runtime.tools.failures import Failure
from kit.runtime.tools.values import as_text, digest

# A run without records cannot outlive the process, so neither need its outputs.
_in_memory: LRUCache[tuple[str, str], str] = LRUCache(maxsize=100_000_000, getsizeof=len)
_lock = threading.Lock()


def shortened(value: Any, limit: int | None) -> Any:
    if limit is None or isinstance(value, Failure | ToolOutputMixin) or _holds_media(value):
        return value
    text = as_text(value)
    if len(text) <= limit:
        return value
    handle = _store(text)
    head, tail = limit // 4, limit // 8
    gap = f'[{len(text) - head - tail} characters left out: read_output(handle="{handle}", start={head})]'
    return f"{text[:head]}\n{gap}\n{text[len(text) - tail :]}"


def stored(handle: str) -> str | None:
    thread_id, records = _thread_and_records()
    if records:
        return records.get(thread_id, f"output:{handle}")
    with _lock:
        return _in_memory.get((thread_id, handle))


def _store(text: str) -> str:
    handle = digest(text)[:12]
    thread_id, records = _thread_and_records()
    if records:
        records.claim(thread_id, f"output:{handle}", text.encode(errors="replace").decode())
    else:
        with _lock:
            _in_memory[thread_id, handle] = text[: int(_in_memory.maxsize)]
    return handle


def _thread_and_records() -> tuple[str, Any]:
    task = current_task()
    return (task.thread_id, records_of(task.saver)) if task else ("", None)


def _holds_media(value: Any) -> bool:
    """Half of an image is of no use, and a model does not read one as text."""
    blocks = value if isinstance(value, list) else [value]
    return any(isinstance(block, dspy.Type) or _is_media(block) for block in blocks)


def _is_media(block: Any) -> bool:
    typed = isinstance(block, dict) and block.get("type") in ("image", "image_url", "audio", "file")
    return typed and not block.keys().isdisjoint({"base64", "data", "image_url", "source"})
