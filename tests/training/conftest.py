import pytest

from kit.models.local import finetuning
from kit.models.local.convert import convert
from kit.models.local.runtime import runtime_for
from kit.models.local.server import Server
from kit.models.local.trained import KEY, sha256_of
from tests.models.conftest import checkpoint as checkpoint


@pytest.fixture
def base(checkpoint, tmp_path_factory, monkeypatch):
    """The name of a tiny model, with a cache of its own."""
    monkeypatch.setenv("KIT_CACHE_DIR", str(tmp_path_factory.mktemp("kit-cache")))
    monkeypatch.setenv("KIT_LOCAL_THREADS", "1")
    return f"local:{checkpoint}"


@pytest.fixture
def lessons(base, checkpoint, monkeypatch):
    """All of training but PyTorch's part: the weights stay as they were, and this lists the text to be learnt."""
    seen = []

    def write_unchanged(job, examples, training, folder):
        server = runtime_for(training.base, training.context).server
        seen.extend(
            tuple(server.post("/detokenize", {"tokens": part})["content"] for part in each) for each in examples
        )
        convert(
            checkpoint,
            draft := folder / "draft",
            {KEY: training.model_copy(update={"losses": [2, 1]}).model_dump_json()},
        )
        return draft.replace(folder / f"{checkpoint.name}-{sha256_of(draft)[:12]}.gguf")

    monkeypatch.setattr(finetuning, "_NEEDS", ())
    monkeypatch.setattr(finetuning, "_train", write_unchanged)
    return seen


@pytest.fixture
def sent(monkeypatch):
    """Each prompt that reaches llama.cpp, with as much of the reply as was written for the model."""
    prompts, stream = [], Server.stream
    monkeypatch.setattr(
        Server, "stream", lambda self, path, body: prompts.append(body["prompt"]) or stream(self, path, body)
    )
    return prompts
