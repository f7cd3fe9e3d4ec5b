import os
import signal
import tempfile

import pytest
from hypothesis import settings

# Set before DSPy and MLflow are imported, and inherited by the processes that tests start.
os.environ["DSPY_CACHEDIR"] = tempfile.mkdtemp(prefix="kit-test-cache-")
os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ["KIT_EMBEDDER"] = "lexical"
os.environ.pop("MLFLOW_TRACKING_URI", None)
# A shell starts a background job with Ctrl-C ignored, and the processes that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Give each test its own working folder, an empty reply cache, and no key that another test made known."""
    import dspy

    import kit.tracking

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DSPY_CACHEDIR", str(tmp_path / "reply-cache"))
    monkeypatch.setattr("kit.redaction._added_secrets", set())
    dspy.configure_cache(enable_disk_cache=False, enable_memory_cache=True)
    dspy.settings.trace.clear()
    yield
    kit.tracking.untrack()


@pytest.fixture(scope="session")
def shared_folder(tmp_path_factory):
    """An MLflow store for many tests, since making one takes seconds."""
    return tmp_path_factory.mktemp("mlruns")


@pytest.fixture
def lm(monkeypatch):
    """A simulated model that learns from demos, as DSPy's default for every thread."""
    from dspy.dsp.utils.settings import main_thread_config

    from tests.shapes import learner_lm

    monkeypatch.setitem(main_thread_config, "lm", model := learner_lm())
    return model


@pytest.fixture
def quick_retries(monkeypatch):
    monkeypatch.setattr("kit.models.retries.BACKOFF_SECONDS", (0.001, 0.001, 0.001))
