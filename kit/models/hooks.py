"""Puts the gateway in front of every DSPy and LangChain model call, the first time that anything needs it."""

import os
import threading

_lock = threading.Lock()
_installed = False


def install() -> None:
    global _installed
    if _installed:
        return
    with _lock:
        if _installed:
            return
        # DSPy downloads a price list unless told to use the one it ships. Setting this to False asks for the download.
        os.environ.setdefault("LITELLM_LOCAL_MODEL_COST_MAP", "True")
        from kit.private import threads as threads_hooks
        from kit.private.dspy import calls as dspy_calls
        from kit.private.langchain import calls as langchain_calls

        for library in (dspy_calls, langchain_calls, threads_hooks):
            library.install()
        _installed = True
