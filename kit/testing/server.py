"""A scripted model behind OpenAI's chat protocol, on loopback, with the faults that real servers have."""

import json
import threading
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Literal

import dspy

from kit.errors import KitError
from kit.models import factory
from kit.testing.chat_model import split_reply
from kit.testing.prompt import Prompt
from kit.testing.script import Replies, Script, count_tokens, split_tokens

# An HTTP status; no answer; a connection that ends within the body; a whole response holding half of the JSON.
Fault = int | Literal["hang", "cut", "garbled"]


@dataclass(frozen=True)
class Received:
    path: str
    key: str | None
    body: dict[str, Any]


class ModelServer:
    """Serves `/v1/chat/completions` and nothing else, like most self-hosted servers. Use it in a `with` block.

    `reply` is as for `scripted_lm`. With `key` or `models`, other keys get 401 and other models 404. `usage=False`
    reports no token counts.
    """

    def __init__(
        self,
        reply: Replies,
        *,
        key: str | None = None,
        models: list[str] | None = None,
        delay: float = 0,
        usage: bool = True,
    ) -> None:
        self.script, self.key, self.models, self.delay, self.usage = Script(reply), key, models, delay, usage
        self.requests: list[Received] = []
        self.closing = threading.Event()
        self._faults: deque[Fault | None] = deque()
        self._lasting_fault: Fault | None = None
        self._lock = threading.Lock()
        self._http = _Listener(("127.0.0.1", 0), _Handler)
        self._http.owner = self
        self.url = f"http://127.0.0.1:{self._http.server_port}/v1"

    def __enter__(self) -> ModelServer:
        threading.Thread(target=self._http.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *error: object) -> None:
        self.closing.set()
        self._http.shutdown()
        self._http.server_close()

    @property
    def prompts(self) -> list[Prompt]:
        """The requests that were answered. `requests` also has those that met a fault."""
        return self.script.prompts

    def lm(self, model: str = "scripted", **settings: Any) -> dspy.LM:
        return factory.lm(model, **{"base_url": self.url, "api_key": self.key, **settings})

    def fail(self, fault: Fault, times: int | None = 1, after: int = 0) -> None:
        """Answer `after` requests, then meet `times` with the fault, or all until `recover` if `times` is None."""
        if fault not in ("hang", "cut", "garbled", *range(400, 600)):
            raise KitError(f'{fault!r} is not a fault. Use an HTTP error status, "hang", "cut" or "garbled".')
        with self._lock:
            self._faults += [None] * after + [fault] * (times or 0)
            self._lasting_fault = fault if times is None else None

    def recover(self) -> None:
        with self._lock:
            self._faults.clear()
            self._lasting_fault = None

    def receive(self, request: Received) -> Fault | None:
        with self._lock:
            self.requests.append(request)
            return self._faults.popleft() if self._faults else self._lasting_fault


class _Listener(ThreadingHTTPServer):
    request_queue_size = 256
    owner: ModelServer


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: _Listener

    def handle(self) -> None:
        with suppress(ConnectionError):  # the client gave up or was killed
            super().handle()

    def log_message(self, format: str, *args: Any) -> None:
        pass

    def do_POST(self) -> None:
        owner = self.server.owner
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        key = self.headers.get("Authorization", "").removeprefix("Bearer ") or self.headers.get("x-api-key")
        fault = owner.receive(Received(self.path, key, body))
        if owner.closing.wait(None if fault == "hang" else owner.delay):
            self.close_connection = True
        elif self.path != "/v1/chat/completions":
            self._refuse(404, f"There is nothing at {self.path}.")
        elif owner.key and key != owner.key:
            self._refuse(401, "The API key is wrong.", "invalid_api_key")
        elif owner.models and body["model"] not in owner.models:
            self._refuse(404, f"The model {body['model']} does not exist.", "model_not_found")
        elif isinstance(fault, int):
            self._refuse(fault, f"Injected fault {fault}.")
        elif fault:
            whole, content_type = _encode(body, "This reply will not arrive whole.", [], None)
            self._send(200, whole[: len(whole) // 2], content_type, len(whole) if fault == "cut" else None)
        else:
            self._answer(body)

    def _answer(self, body: dict[str, Any]) -> None:
        owner = self.server.owner
        tools = [tool["function"]["name"] for tool in body.get("tools", ())]
        prompt = Prompt(body["messages"], body.get("temperature"), body.get("seed"), tools)
        try:
            text, tool_calls = split_reply(prompt, owner.script.answer(prompt))
        except Exception as error:
            self._refuse(500, f"The script raised {error!r}.")
            return
        inputs, outputs = count_tokens(prompt.text), count_tokens(text)
        usage = {"prompt_tokens": inputs, "completion_tokens": outputs, "total_tokens": inputs + outputs}
        self._send(200, *_encode(body, text, tool_calls, usage if owner.usage else None))

    def _refuse(self, status: int, message: str, code: str | None = None) -> None:
        self._send(status, json.dumps({"error": {"message": message, "code": code}}).encode(), "application/json")

    def _send(self, status: int, content: bytes, content_type: str, promised: int | None = None) -> None:
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(promised or len(content)))
        if status != 200:
            self.send_header("Retry-After", "0")  # so that tests do not wait out a client's backoff
        self.end_headers()
        self.wfile.write(content)
        self.close_connection |= promised is not None


def _encode(request: dict[str, Any], text: str, tool_calls: list[Any], usage: Any) -> tuple[bytes, str]:
    head = {"id": "chatcmpl-scripted", "created": 0, "model": request["model"]}
    functions = [{"name": call["name"], "arguments": json.dumps(call["args"])} for call in tool_calls]
    calls = [
        {"index": index, "id": call["id"], "type": "function", "function": functions[index]}
        for index, call in enumerate(tool_calls)
    ]
    extra, finish_reason = ({"tool_calls": calls}, "tool_calls") if calls else ({}, "stop")
    if not request.get("stream"):
        choice = {
            "index": 0,
            "message": {"role": "assistant", "content": text, **extra},
            "finish_reason": finish_reason,
        }
        completion = {**head, "object": "chat.completion", "choices": [choice], "usage": usage}
        return json.dumps(completion).encode(), "application/json"
    head["object"] = "chat.completion.chunk"
    deltas = [{"role": "assistant"}, *({"content": token} for token in split_tokens(text))]
    events = [{**head, "choices": [{"index": 0, "delta": delta, "finish_reason": None}]} for delta in deltas]
    events.append({**head, "choices": [{"index": 0, "delta": extra, "finish_reason": finish_reason}], "usage": usage})
    lines = [*map(json.dumps, events), "[DONE]"]
    return "".join(f"data: {line}\n\n" for line in lines).encode(), "text/event-stream"
