"""One loopback server that speaks as OpenAI, Anthropic, Gemini, Bedrock and Ollama do, and their real clients.

with Providers({"answer": "Paris"}) as server:
    server.chat("anthropic").invoke("Capital of France?")
    server.fail(ERRORS["anthropic"]["overloaded"], times=2)
"""

import json
import os
import struct
import threading
import time
import zlib
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

import kit
from kit.testing.chat_model import split_reply
from kit.testing.prompt import Prompt
from kit.testing.script import Script

os.environ["AWS_EC2_METADATA_DISABLED"] = "true"

PROVIDERS = ("openai", "anthropic", "gemini", "bedrock", "ollama")
MODELS = {
    "openai": "gpt-4o-mini",
    "anthropic": "claude-sonnet-4-5",
    "gemini": "gemini-2.5-flash",
    "bedrock": "anthropic.claude-sonnet-4-5-20250929-v1:0",
    "ollama": "llama3.2",
}
KEY = "not-a-real-key"


@dataclass(frozen=True)
class Error:
    kind: str  # What the kit should make of it: "row", "outage" or "fatal".
    status: int
    body: Any
    headers: dict = field(default_factory=dict)


def openai_error(kind, status, message, code=None, type="invalid_request_error"):
    return Error(kind, status, {"error": {"message": message, "type": type, "param": None, "code": code}})


def anthropic_error(kind, status, type, message):
    return Error(kind, status, {"type": "error", "error": {"type": type, "message": message}})


def gemini_error(kind, status, name, message):
    return Error(kind, status, {"error": {"code": status, "message": message, "status": name}})


def bedrock_error(kind, status, name, message):
    return Error(kind, status, {"message": message}, {"x-amzn-ErrorType": name})


def completion(**choice):
    choice = {"index": 0, "message": {"role": "assistant", "content": "Par"}, **choice}
    return {"id": "1", "object": "chat.completion", "created": 0, "model": "m", "choices": [choice]}


ERRORS = {
    "openai": {
        "throttled": openai_error("outage", 429, "Rate limit reached for requests", "rate_limit_exceeded", "requests"),
        "overloaded": openai_error("outage", 503, "The engine is currently overloaded", type="server_error"),
        "key": openai_error("fatal", 401, "Incorrect API key provided", "invalid_api_key"),
        "credit": openai_error("fatal", 429, "You exceeded your current quota", *["insufficient_quota"] * 2),
        "setting": openai_error("fatal", 400, "Unsupported value: 'temperature' is not 0.2", "unsupported_value"),
        "model": openai_error("fatal", 404, "The model does not exist", "model_not_found"),
        "overflow": openai_error("row", 400, "The maximum context length is 8192 tokens", "context_length_exceeded"),
        "too_large": openai_error("row", 429, "Request too large for gpt-4o on tokens per min", "rate_limit_exceeded"),
        "moderation": Error("row", 403, {"error": {"code": 403, "message": "Your input was flagged for violence"}}),
        "vllm_overflow": Error(
            "row", 400, {"object": "error", "message": "This model's maximum context length is 4096", "code": 400}
        ),
        "llama_overflow": openai_error(
            "row", 400, "the request exceeds the available context size", 400, "exceed_context_size_error"
        ),
        "in_a_200": Error("outage", 200, {"error": {"code": 502, "message": "Provider returned error"}}),
        "text_in_a_200": Error("outage", 200, {"error": "upstream failed"}),
        "finish_error": Error("outage", 200, completion(finish_reason="error")),
        "no_choices": Error("outage", 200, {**completion(), "choices": []}),
    },
    "anthropic": {
        "throttled": anthropic_error("outage", 429, "rate_limit_error", "This request would exceed your rate limit"),
        "overloaded": anthropic_error("outage", 529, "overloaded_error", "Overloaded"),
        "key": anthropic_error("fatal", 401, "authentication_error", "invalid x-api-key"),
        "credit": anthropic_error("fatal", 400, "invalid_request_error", "Your credit balance is too low"),
        "model": anthropic_error("fatal", 404, "not_found_error", "model: claude"),
        "overflow": anthropic_error("row", 400, "invalid_request_error", "prompt is too long: 201000 tokens > 200000"),
        "too_large": anthropic_error("row", 413, "request_too_large", "Request exceeds the maximum size"),
    },
    "gemini": {
        "throttled": gemini_error(
            "outage", 429, "RESOURCE_EXHAUSTED", "You exceeded your current quota, check your plan and billing details."
        ),
        "overloaded": gemini_error("outage", 503, "UNAVAILABLE", "The model is overloaded."),
        "key": gemini_error("fatal", 400, "INVALID_ARGUMENT", "API key not valid. Please pass a valid API key."),
        "region": gemini_error("fatal", 400, "FAILED_PRECONDITION", "User location is not supported for the API use."),
        "model": gemini_error("fatal", 404, "NOT_FOUND", "models/gemini is not found"),
        "overflow": gemini_error(
            "row", 400, "INVALID_ARGUMENT", "The input token count (1200000) exceeds the maximum number of tokens"
        ),
    },
    "bedrock": {
        "throttled": bedrock_error("outage", 429, "ThrottlingException", "Too many tokens, please wait."),
        "quota": bedrock_error("outage", 400, "ServiceQuotaExceededException", "It exceeds the service quota"),
        "overloaded": bedrock_error("outage", 503, "ServiceUnavailableException", "Bedrock is unable to process it"),
        "timeout": bedrock_error("outage", 408, "ModelTimeoutException", "The request took too long"),
        "key": bedrock_error("fatal", 403, "ExpiredTokenException", "The security token in the request is expired"),
        "model": bedrock_error("fatal", 400, "ValidationException", "The provided model identifier is invalid."),
        "overflow": bedrock_error("row", 400, "ValidationException", "Input is too long for requested model."),
    },
    "ollama": {
        "throttled": Error("outage", 429, {"error": "too many requests"}),
        "overloaded": Error("outage", 503, {"error": "server busy, please try again"}),
        "in_a_200": Error("outage", 200, {"error": "an error was encountered while running the model"}),
        "model": Error("fatal", 404, {"error": "model 'llama3.2' not found"}),
        "setting": Error("fatal", 400, {"error": "llama3.2 does not support tools"}),
    },
}


@dataclass(frozen=True)
class Received:
    provider: str  # Whose protocol it came in.
    path: str
    body: dict
    time: float

    @property
    def prompt(self):
        """The messages, system prompt included, as roles and text, with the names of the tools offered."""
        body, tools = self.body, self.body.get("tools") or self.body.get("toolConfig", {}).get("tools", [])
        system = _text(body.get("system") or body.get("systemInstruction"))
        turns = [_turn(turn) for turn in body.get("messages") or body["contents"]]
        tools = [one for tool in tools for one in tool.get("functionDeclarations", [tool])]
        names = [(tool.get("function") or tool.get("toolSpec") or tool).get("name") for tool in tools]
        return Prompt([{"role": "system", "content": system}] * bool(system) + turns, tools=names)


def _turn(turn):
    content = turn.get("content") or turn.get("parts")
    first = content[0] if isinstance(content, list) else {}
    is_result = bool({"tool_use_id", "toolResult", "functionResponse"} & first.keys())
    return {"role": "tool" if is_result else turn["role"].replace("model", "assistant"), "content": _text(content)}


def _text(content):
    if isinstance(content, list):
        return "".join(map(_text, content))
    if not isinstance(content, dict):
        return content or ""
    if "functionResponse" in content:
        return "".join(map(str, content["functionResponse"]["response"].values()))
    return _text(next(filter(None, map(content.get, ("text", "content", "parts", "toolResult"))), ""))


class Providers(ThreadingHTTPServer):
    """`reply` is as for `scripted_chat_model`. `refuse` may be set to a function of a request that gives an `Error`."""

    request_queue_size = 256

    def __init__(self, reply="Hello.", delay=0):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.script, self.delay = Script(reply), delay
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests = []
        self.usage = {}  # Added to the provider's own token counts.
        self.refuse = lambda request: None
        self.lock = threading.Lock()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()

    def fail(self, error, times=None):
        last = times and len(self.requests) + times
        self.refuse = lambda request: error if last is None or len(self.requests) <= last else None

    def chat(self, provider, model=None, **settings):
        """LangChain's model."""
        model = model or MODELS[provider]
        if provider == "openai":
            from langchain_openai import ChatOpenAI

            return ChatOpenAI(model=model, base_url=f"{self.url}/v1", api_key=KEY, **settings)
        if provider == "anthropic":
            from langchain_anthropic import ChatAnthropic

            return ChatAnthropic(model=model, base_url=self.url, api_key=KEY, **{"max_tokens": 1024, **settings})
        if provider == "gemini":
            from langchain_google_genai import ChatGoogleGenerativeAI as Gemini

            over_http = {"transport": "rest"} if "transport" in Gemini.model_fields else {}
            return Gemini(model=model, base_url=self.url, google_api_key=KEY, **over_http, **settings)
        if provider == "bedrock":
            from langchain_aws import ChatBedrockConverse

            keys = {"aws_access_key_id": KEY, "aws_secret_access_key": KEY, "region_name": "us-east-1"}
            return ChatBedrockConverse(model=model, endpoint_url=self.url, **keys, **settings)
        from langchain_ollama import ChatOllama

        return ChatOllama(model=model, base_url=self.url, **settings)

    def lm(self, provider, model=None, **settings):
        """DSPy's own client. It reaches Bedrock and Ollama through their copies of OpenAI's protocol."""
        prefix = {"bedrock": "bedrock-chat", "ollama": "ollama_chat"}.get(provider, provider)
        url = f"{self.url}/v1beta" if provider == "gemini" else f"{self.url}/v1"
        return kit.lm(f"{prefix}/{model or MODELS[provider]}", base_url=url, api_key=KEY, **settings)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def log_message(self, *args):
        pass

    def do_POST(self):
        server, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        provider, write = next(found for mark, found in _ROUTES.items() if mark in self.path)
        with server.lock:
            server.requests.append(request := Received(provider, self.path, body, time.monotonic()))
            error = server.refuse(request)
        streams = body.get("stream") or "stream" in self.path.rpartition("/")[2].lower()
        if error and (error.status, provider, streams) == (200, "openai", True):
            choices = [{"delta": choice["message"], **choice} for choice in error.body.get("choices", ())]
            content, kind = _events([{**error.body, "choices": choices}])
            self._send(200, content + b"data: [DONE]\n\n", kind, {})
            return
        if error:
            self._send(error.status, json.dumps(error.body).encode(), "application/json", error.headers)
            return
        time.sleep(server.delay)
        text, calls = split_reply(prompt := request.prompt, server.script.answer(prompt))
        reply = write(request, text, calls, server.usage, streams)
        self._send(200, *(reply if streams else (json.dumps(reply).encode(), "application/json")), {})

    def _send(self, status, content, content_type, headers):
        self.send_response(status)
        for name, value in {"Content-Type": content_type, "Content-Length": len(content), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(content)


def _events(events, named=False):
    lines = [(f"event: {event['type']}\n" if named else "") + f"data: {json.dumps(event)}\n\n" for event in events]
    return "".join(lines).encode(), "text/event-stream"


def _openai(request, text, calls, usage, streams):
    message = {"role": "assistant", "content": text}
    functions = [{"name": call["name"], "arguments": json.dumps(call["args"])} for call in calls]
    if calls:
        message["tool_calls"] = [
            {"index": index, "id": call["id"], "type": "function", "function": functions[index]}
            for index, call in enumerate(calls)
        ]
    choice = {
        "index": 0,
        "delta" if streams else "message": message,
        "finish_reason": "tool_calls" if calls else "stop",
    }
    reply = {**completion(), "model": request.body["model"], "choices": [choice]}
    reply["usage"] = {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 15, **usage}
    if not streams:
        return reply
    content, kind = _events([{**reply, "object": "chat.completion.chunk"}])
    return content + b"data: [DONE]\n\n", kind


def _anthropic(request, text, calls, usage, streams):
    blocks = [{"type": "text", "text": text}] * bool(text)
    blocks += [{"type": "tool_use", "id": call["id"], "name": call["name"], "input": call["args"]} for call in calls]
    ending = {"stop_reason": "tool_use" if calls else "end_turn", "stop_sequence": None}
    reply = {"id": "msg_1", "type": "message", "role": "assistant", "model": request.body["model"], "content": blocks}
    cached = {"cache_read_input_tokens": 0, "cache_creation_input_tokens": 0}
    reply |= {**ending, "usage": {"input_tokens": 10, "output_tokens": 5, **cached, **usage}}
    if not streams:
        return reply
    events = [{"type": "message_start", "message": {**reply, "content": [], "stop_reason": None}}]
    for index, block in enumerate(blocks):
        if block["type"] == "text":
            start, delta = {**block, "text": ""}, {"type": "text_delta", "text": text}
        else:
            start, delta = (
                {**block, "input": {}},
                {"type": "input_json_delta", "partial_json": json.dumps(block["input"])},
            )
        events += [
            {"type": "content_block_start", "index": index, "content_block": start},
            {"type": "content_block_delta", "index": index, "delta": delta},
            {"type": "content_block_stop", "index": index},
        ]
    events += [{"type": "message_delta", "delta": ending, "usage": reply["usage"]}, {"type": "message_stop"}]
    return _events(events, named=True)


def _gemini(request, text, calls, usage, streams):
    parts = [{"text": text}] * bool(text) + [{"functionCall": {"name": c["name"], "args": c["args"]}} for c in calls]
    reply = {
        "candidates": [{"content": {"role": "model", "parts": parts}, "finishReason": "STOP", "index": 0}],
        "usageMetadata": {"promptTokenCount": 10, "candidatesTokenCount": 5, "totalTokenCount": 15, **usage},
    }
    if not streams:
        return reply
    return _events([reply]) if "alt=sse" in request.path else (json.dumps([reply]).encode(), "application/json")


def _bedrock(request, text, calls, usage, streams):
    uses = [{"toolUseId": call["id"], "name": call["name"], "input": call["args"]} for call in calls]
    ending = {"stopReason": "tool_use" if calls else "end_turn"}
    counts = {"usage": {"inputTokens": 10, "outputTokens": 5, "totalTokens": 15, **usage}, "metrics": {"latencyMs": 1}}
    if not streams:
        content = [{"text": text}] * bool(text) + [{"toolUse": use} for use in uses]
        return {"output": {"message": {"role": "assistant", "content": content}}, **ending, **counts}
    events = [("messageStart", {"role": "assistant"})]
    events += [("contentBlockDelta", {"contentBlockIndex": 0, "delta": {"text": text}})] * bool(text)
    for index, use in enumerate(uses, start=1):
        arguments = json.dumps(use.pop("input"))
        events += [
            ("contentBlockStart", {"contentBlockIndex": index, "start": {"toolUse": use}}),
            ("contentBlockDelta", {"contentBlockIndex": index, "delta": {"toolUse": {"input": arguments}}}),
        ]
    events += [("messageStop", ending), ("metadata", counts)]
    return b"".join(_aws_event(*event) for event in events), "application/vnd.amazon.eventstream"


def _aws_event(name, event):
    pairs = {b":event-type": name.encode(), b":message-type": b"event", b":content-type": b"application/json"}
    headers = b"".join(bytes([len(key)]) + key + struct.pack(">BH", 7, len(v)) + v for key, v in pairs.items())
    payload = json.dumps(event).encode()
    prelude = struct.pack(">II", 16 + len(headers) + len(payload), len(headers))
    message = prelude + struct.pack(">I", zlib.crc32(prelude)) + headers + payload
    return message + struct.pack(">I", zlib.crc32(message))


def _ollama(request, text, calls, usage, streams):
    functions = [{"function": {"name": call["name"], "arguments": call["args"]}} for call in calls]
    reply = {"model": request.body["model"], "message": {"role": "assistant", "content": text, "tool_calls": functions}}
    reply |= {"done": True, "done_reason": "stop", "prompt_eval_count": 10, "eval_count": 5, **usage}
    return (json.dumps(reply).encode() + b"\n", "application/x-ndjson") if streams else reply


_ROUTES = {
    "/chat/completions": ("openai", _openai),
    "/messages": ("anthropic", _anthropic),
    "/models/": ("gemini", _gemini),
    "/converse": ("bedrock", _bedrock),
    "/api/chat": ("ollama", _ollama),
}
