"""Replies in DSPy's cache."""

import asyncio
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import dspy

from kit.private.dspy.providers import listed_price


def key_of(request: dict[str, Any]) -> str | None:
    replies = dspy.cache
    return replies.cache_key(request) if replies.enable_disk_cache or replies.enable_memory_cache else None


def get(request: dict[str, Any]) -> Any:
    return dspy.cache.get(request)


def put(request: dict[str, Any], record: Any) -> None:
    replies = dspy.cache
    if replies.enable_disk_cache:
        _make_private(replies.disk_cache)
    replies.put(request, record, enable_memory_cache=not replies.enable_disk_cache)


@lru_cache(maxsize=1)
def _make_private(disk_cache: Any) -> None:
    """The folder itself is left as it is if it holds anything else."""
    folder = Path(disk_cache.directory)
    shards = list(folder.glob("[0-9][0-9][0-9]"))
    whole = [folder] if len(shards) == len(list(folder.glob("*"))) else []
    for path in (*whole, *shards, *folder.glob("[0-9][0-9][0-9]/cache.db*")):
        with suppress(OSError):  # another user's, and so shared on purpose
            path.chmod(0o700 if path.is_dir() else 0o600)


async def open_files() -> None:
    """Open DSPy's cache and price list off the event loop, where servers such as `langgraph dev` forbid it."""
    if not _open_files.cache_info().currsize:
        await asyncio.to_thread(_open_files)


@cache
def _open_files() -> object:
    return dspy.cache, listed_price("openai", "gpt-4o-mini")
