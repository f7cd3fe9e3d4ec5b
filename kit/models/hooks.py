"""Puts the gateway in front of every DSPy and LangChain model call, the first time that anything needs it."""

import os
import threading

from kit.models import chat_calls, chat_streams, dspy_calls
from kit.private import threads

_lock = threading.Lock()
_installed = False


def install() -> None:
    global _installed
    if _installed:
        return
    with _lock:
        if not _installed:
            # DSPy downloads a price list unless told to use the one it ships. Set to False, this asks for the download.
            os.environ.setdefault("LITELLM_LOCAL_MODEL_COST_MAP", "True")
            dspy_calls.install()
            chat_calls.hook_generation()
            chat_streams.hook_entries()
            threads.install()
            _installed = True
