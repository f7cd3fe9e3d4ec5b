"""DSPy's OpenAI provider and OpenAI's own client, against a server on loopback."""

import json
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import openai
import pytest

import kit
from tests.training import apps
from tests.training.apps import ANSWER, CALL, requests, words

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:dspy.clients.openai")

TRAINED = "ft:gpt-4o-mini:acme::1"


class Provider(BaseHTTPRequestHandler):
    """Simulated: only its trained model can tell fruit from trees."""

    def do_POST(self):
        body, server = self.rfile.read(int(self.headers["Content-Length"])).decode(), self.server
        if self.path == "/v1/files":
            server.uploads.append([json.loads(line) for line in re.findall(r'^\{"messages".*', body, re.MULTILINE)])
            return self.send({"id": "file-1"})
        if self.path == "/v1/fine_tuning/jobs":
            return self.send({"id": "job-1"})
        server.chats.append(chat := json.loads(body))
        is_fruit = chat["model"] == TRAINED and "fff" in chat["messages"][-1]["content"].lower()
        kind = "fruit" if is_fruit else "tree"
        call = {"id": "c", "type": "function", "function": {"name": "file", "arguments": json.dumps({"kind": kind})}}
        fields = f"<answer>{kind}</answer>" if "<answer>" in body else f"[[ ## answer ## ]]\n{kind}"
        message = {"role": "assistant", **({"tool_calls": [call]} if "tools" in chat else {"content": fields})}
        usage = {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2}
        return self.send(
            {"id": "1", "choices": [{"index": 0, "message": message, "finish_reason": "stop"}], "usage": usage}
        )

    def do_GET(self):
        self.server.polls += 1
        job = {"id": "job-1", "status": self.server.status, "fine_tuned_model": TRAINED, "estimated_finish": None}
        self.send({"object": "list", "data": []} if "/events" in self.path else job)

    def send(self, reply):
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def provider(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Provider) as server:
        server.uploads, server.chats, server.status, server.polls = [], [], "succeeded", 0
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        server.lm = kit.lm(f"gpt-4o-mini@{server.url}")
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        monkeypatch.setenv("OPENAI_API_KEY", "none")
        monkeypatch.setattr(openai, "base_url", f"{server.url}/")
        monkeypatch.setattr("dspy.clients.openai.time", SimpleNamespace(sleep=lambda _: time.sleep(0.05)))
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def finetune(provider, is_agent=False, **options):
    graph = apps.agent(kit.chat_model(provider.lm)) if is_agent else apps.predictor()
    metric, rows = (CALL, requests) if is_agent else (ANSWER, words)
    options |= {"train": rows(10), "test": rows(4, 10), "real_tools": ["file"]}
    return graph, kit.compile(graph, metric, lm=provider.lm, optimizer="finetune", **options)


@pytest.mark.parametrize("is_agent", [False, True])
def test_a_provider_trains_on_what_it_will_be_sent_and_is_paid_once(provider, is_agent):
    graph, result = finetune(provider, is_agent)
    assert (result.before.score, result.after.score) == (0.5, 1)
    result.program.save("tuned.json")
    served = kit.load("tuned.json", graph, models=[provider.lm]).graph
    served.invoke({"messages": [("user", "fff 4")]} if is_agent else {"question": "fff 4"})
    [upload], request = provider.uploads, provider.chats[-1]
    [chat] = [chat for chat in upload if chat["messages"][:-1] == request["messages"]]
    assert request["model"] == TRAINED and len(upload) == 10
    assert chat.get("tools") == request.get("tools") and "fruit" in json.dumps(chat["messages"][-1])
    assert finetune(provider, is_agent)[1].after.score == 1 and len(provider.uploads) == 1


def test_a_job_that_was_left_running_is_picked_up_again(provider, monkeypatch):
    provider.status, budget = "running", kit.Budget(seconds=600)
    monkeypatch.setattr(budget, "remaining", lambda: {"seconds": 0 if provider.polls > 3 else 600})
    _, result = finetune(provider, budget=budget)
    assert "during training" in result.stopped and not result.changed
    provider.status = "succeeded"
    assert finetune(provider)[1].after.score == 1 and len(provider.uploads) == 1


def test_a_failed_job_is_an_error(provider):
    provider.status = "failed"
    with pytest.raises(kit.KitError, match="Training openai/gpt-4o-mini failed"):
        finetune(provider)


def test_data_is_not_uploaded_to_another_server_than_the_models(provider, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", f"{provider.url}/other")
    with pytest.raises(kit.KitError, match="would upload the training data to"):
        finetune(provider)
    assert not provider.uploads
