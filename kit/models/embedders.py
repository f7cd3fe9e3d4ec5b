"""Embedders for nearest demos and shortcuts: the kit's own, a hosted one by name, or DSPy's or LangChain's."""

import functools
import os
import threading
from typing import Any

import dspy

from kit.bridge.nearest.index import Embedder
from kit.errors import KitError
from kit.models import lexical

LEXICAL = "lexical"
DEFAULT = "local:sentence-transformers/all-MiniLM-L6-v2"
MULTILINGUAL = "local:sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
_SUPPLIED = "supplied:"
_ALIASES = {"local": DEFAULT, "multilingual": MULTILINGUAL}
_CHOICES = '"local", "multilingual", "lexical", "local:MODEL", "openai/MODEL", or a DSPy or LangChain embedder'

_starting = threading.Lock()


def embedder(given: Any) -> Embedder:
    """From anything that `embedder=` takes. Nothing is downloaded or sent until it is used."""
    if isinstance(given, Embedder):
        return given
    if isinstance(given, str):
        return _named(_ALIASES.get(given, given))
    embed = getattr(given, "embed_documents", given)
    if not callable(embed) or isinstance(given, type | dspy.BaseLM):
        raise KitError(f"`embedder` must be {_CHOICES}, not {type(given).__name__}.")
    # Only its name is saved, so that a file never says where to send a key.
    model = next((name for key in ("model", "model_name") if isinstance(name := getattr(given, key, 0), str)), None)
    return Embedder(_SUPPLIED + (model or getattr(given, "__name__", type(given).__name__)), embed)


def for_pool(name: str, given: Any) -> Embedder:
    """The embedder that a saved pool names. The given one stands in for a hosted one, or is a local one's new place."""
    is_local = name == LEXICAL or name.startswith("local:")
    if given is not None and (not is_local or (name != LEXICAL and str(given).startswith("local:"))):
        return embedder(given)
    if name.startswith(_SUPPLIED):
        mend = "Give it: kit.load(path, graph, embedder=...), or set `embedder` in the script's kit.Task."
        raise KitError(
            f"The program needs the embedder {name.removeprefix(_SUPPLIED)}, which a name cannot rebuild. {mend}"
        )
    return _named(name)


@functools.cache
def _named(name: str) -> Embedder:
    if name == LEXICAL:
        return Embedder(name, lexical.embed, is_free=True)
    if name.startswith("local:"):
        return Embedder(name, functools.partial(_embed_locally, name.removeprefix("local:")))
    if name.startswith(("openai/", "azure/")):
        return Embedder(name, dspy.Embedder(name))
    raise KitError(f"There is no embedder {name!r}. Give {_CHOICES}.")


def _embed_locally(name: str, texts: list[str]) -> Any:
    with _starting:
        model = _local(name, os.getpid())
    return model(texts)


@functools.cache
def _local(name: str, process: int) -> Any:
    """A forked process has none of its parent's threads, so it starts its own."""
    from kit.models.local.embedding import LocalEmbedder

    return LocalEmbedder(name)
