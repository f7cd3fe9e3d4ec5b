"""One loaded model, shared by every `kit.lm` that names it, answering one request at a time."""

import logging
import os
import re
import secrets
import threading
from collections.abc import Generator, Iterator
from functools import lru_cache
from typing import Any

from dspy import lm15

from kit.models.failures import ModelSetupError
from kit.models.local import tools, trained_calls, weights
from kit.models.local.decoding import Reply
from kit.models.local.prefixes import Prefixes, snapshot_folder
from kit.models.local.server import Server
from kit.models.local.shortening import Messages, shortened
from kit.models.local.trained import Training
from kit.values import digest

logger = logging.getLogger(__name__)

DEFAULT_MAX_TOKENS = 256

_SMALL_BYTES = 10**9  # A model this small is helped to call tools.
_MARKER = re.compile(r"<[^<>\s]{1,40}>|\[/?[A-Z_]{1,20}\]")
_loaded: dict[tuple[int, str, int], Runtime] = {}
_loading = threading.Lock()


def check_supported(request: lm15.Request) -> None:
    kinds = {part.type for message in request.messages for part in message.parts}
    if kinds - {"text", "tool_call", "tool_result"} or any(tool.type != "function" for tool in request.tools):
        raise ModelSetupError("The local model reads text only, and has no tools of its own.")
    if unknown := request.config.extensions:
        raise ModelSetupError(f"The local model has no setting named {', '.join(unknown)}. Check the spelling.")


def runtime_for(source: str, context: int) -> Runtime:
    key = os.getpid(), weights.version_of(source), context
    with _loading:
        if key not in _loaded:
            _loaded[key] = Runtime(source, context)
        return _loaded[key]


class Runtime:
    def __init__(self, source: str, context: int) -> None:
        file, parent = weights.gguf_file(source), weights.cache_folder() / "prefixes"
        try:
            folder = snapshot_folder(parent)
        except OSError as error:
            raise ModelSetupError(f"Cannot write in {parent}: {error}. Set KIT_CACHE_DIR to another place.") from error
        self.server = Server(file, context, folder)
        self._prefixes = Prefixes(self.server, folder)
        self._small = file.stat().st_size < _SMALL_BYTES
        self._name, self._training, self._warned = file.stem, Training.of(file), False
        self._turn = threading.Lock()
        self._defuse = lru_cache(maxsize=1024)(self._defused)

    def answer(self, request: lm15.Request, abandoned: threading.Event) -> Generator[Any]:
        """The stream events of the reply. It ends early once `abandoned` is set."""
        config, finish_reason = request.config, None
        with self._turn:
            if abandoned.is_set():
                return
            prompt, prefix = self._render(request)
            self._prefixes.load_closest(prompt)
            reply = Reply(self.server, prompt, _sampling(config, prompt), config.max_tokens or DEFAULT_MAX_TOKENS)
            yield lm15.StreamStartEvent(model=request.model)
            for piece in self._write(reply, request):
                if abandoned.is_set():
                    return
                if isinstance(piece, lm15.ToolCallDelta):
                    finish_reason = "tool_call"
                    yield lm15.StreamDeltaEvent(piece)
                elif piece:
                    yield lm15.StreamDeltaEvent(lm15.TextDelta(piece))
            self._prefixes.note_read(prefix)
        yield lm15.StreamEndEvent(finish_reason or ("length" if reply.cut_short else "stop"), reply.usage)

    def _write(self, reply: Reply, request: lm15.Request) -> Iterator[Any]:
        write_calls = trained_calls.write_calls if self._training else tools.write_call
        piece = None
        for piece in write_calls(reply, request, self._small):
            yield piece
        if not isinstance(piece, lm15.ToolCallDelta):
            yield from self._write_answer(reply, request)

    def _write_answer(self, reply: Reply, request: lm15.Request) -> Iterator[str]:
        config = request.config
        if config.response_format:
            yield from reply.write_json(config.response_format.get("schema", {"type": "object"}))
            return
        is_taught = self._training and self._training.follows_tools
        if self._small and not is_taught and request.messages[-1].role == "tool":  # It would recite the result.
            reply.prompt, _ = self._render(request, tools.ASK_FOR_WORDS)
        yield from reply.write_text(list(config.stop), no_json=bool(request.tools))

    def _render(self, request: lm15.Request, postscript: str = "") -> tuple[str, str]:
        """The prompt, and the part of it before the last message."""
        messages = self.turns(request)
        if self._training and (short := shortened(messages, self._training.prompts)):
            messages = short
        elif self._training and not self._warned:
            self._warned = True
            logger.warning("%s got a prompt that it was not trained on, and reads it in full.", self._name)
        messages[-1]["content"] += postscript
        prompt = self.in_template(messages)
        return prompt, prompt[: max(0, prompt.rfind(messages[-1]["content"].strip()))]

    def turns(self, request: lm15.Request, to_train: bool = False) -> Messages:
        is_trained = to_train or self._training
        turns = (
            tools.as_text(request, True, trained_calls.written) if is_trained else tools.as_text(request, self._small)
        )
        return [
            turn | {"content": _MARKER.sub(lambda marker: self._defuse(marker[0]), turn["content"])} for turn in turns
        ]

    def in_template(self, messages: Messages) -> str:
        return self.server.post("/apply-template", {"messages": messages})["prompt"]

    def _defused(self, marker: str) -> str:
        """Keep text that spells a control token, like `<|im_end|>`, from ending the user's turn."""
        plain, parsed = (
            self.server.post("/tokenize", {"content": marker, "parse_special": on}) for on in (False, True)
        )
        return marker if plain == parsed else f"{marker[0]} {marker[1:]}"


def _sampling(config: lm15.Config, prompt: str) -> dict[str, Any]:
    # One seed for all prompts would make every row draw the same random numbers.
    seed = secrets.randbits(28) if config.seed is None else int(digest([config.seed, prompt], 7), 16)
    return {
        "samplers": ["penalties", "top_k", "top_p", "temperature"],
        "temperature": config.temperature or 0,
        "top_k": config.top_k or 40,
        "top_p": config.top_p or 1,
        "frequency_penalty": config.frequency_penalty or 0,
        "presence_penalty": config.presence_penalty or 0,
        "seed": seed,
    }
