import os
import subprocess
import sys
import textwrap
import uuid
from pathlib import Path

import pytest

from kit import tracking


@pytest.fixture
def traces(shared_folder):
    """Turn tracking on in a new experiment. The value reads that experiment's traces, oldest first."""
    tracking.track(shared_folder, experiment=uuid.uuid4().hex)
    import mlflow

    def read(**search):
        mlflow.flush_trace_async_logging()
        found = mlflow.search_traces(return_type="list", **search)
        return sorted(found, key=lambda trace: trace.data.spans[0].start_time_ns)

    return read


@pytest.fixture
def python():
    """Run source in a new process and return what it printed."""

    def run(source):
        done = subprocess.run(
            [sys.executable, "-c", textwrap.dedent(source)],
            capture_output=True,
            text=True,
            timeout=300,
            env=os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])},
        )
        assert done.returncode == 0, done.stderr
        return done

    return run
