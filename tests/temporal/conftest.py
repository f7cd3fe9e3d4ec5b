import asyncio
import os
import signal
import subprocess
import sys
import threading
import time
import uuid
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import dspy
import pytest
from dspy.dsp.utils.settings import main_thread_config

from kit.evaluation.scripts import load_task
from kit.temporal import DurableGraph, connect, connection
from kit.temporal.rows.worker import RowService

ROOT = Path(__file__).parents[2]


@pytest.fixture
def address():
    if not (address := os.environ.get("KIT_TEST_TEMPORAL")):
        pytest.skip("needs a Temporal server: export KIT_TEST_TEMPORAL=$(.ci/temporal)")
    return address


class Server:
    """The test's own event loop, with a client, and workers that end with the test."""

    def __init__(self, address, stack):
        self.address, self._stack, self._loop = address, stack, asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        stack.callback(self._loop.call_soon_threadsafe, self._loop.stop)
        self.client = self(connect(address))

    def __call__(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(timeout=180)

    def serve(self, make_workers):
        """Returns the function that stops them."""

        async def start():
            workers = make_workers()
            return workers, [asyncio.ensure_future(worker.run()) for worker in workers]

        async def stop():
            await asyncio.gather(*(worker.shutdown() for worker in workers), *running)

        workers, running = self(start())
        self._stack.callback(lambda: self(stop()))
        return lambda: self(stop())

    def serve_rows(self, script, task, slots=4, **options):
        service = RowService(script, task, {}, **options)
        client = self(connect(self.address))  # The SDK lets a client poll a queue only once.
        return self.serve(lambda: service.workers(client, slots))

    def histories(self, queue):
        async def fetch():
            found = [each async for each in self.client.list_workflows(f"TaskQueue = '{queue}'")]
            return [await self.client.get_workflow_handle(e.id, run_id=e.run_id).fetch_history() for e in found]

        return self(fetch())


@pytest.fixture
def server(address, monkeypatch):
    monkeypatch.setattr(connection, "GRACE", connection.GRACE / 100)
    with ExitStack() as stack:
        yield Server(address, stack)


@pytest.fixture
def write_task(monkeypatch):
    """Save source as a script with a name of its own, load its task, and make its model DSPy's default."""
    monkeypatch.setattr(sys, "path", list(sys.path))

    def write(source):
        script = f"task_{uuid.uuid4().hex[:12]}.py"
        Path(script).write_text(f"import dspy, kit\nfrom kit.testing import *\nfrom tests.shapes import *\n{source}")
        task = load_task(script)
        monkeypatch.setitem(main_thread_config, "lm", task.lm or dspy.settings.lm)
        return script, task

    return write


@pytest.fixture
def spawn():
    """Start Python with these arguments. Whatever is still running is killed when the test ends."""

    @contextmanager
    def running(*arguments):
        with Path(f"process-{uuid.uuid4().hex}.log").open("w") as log:
            environment = {**os.environ, "PYTHONPATH": str(ROOT), "DSPY_CACHEDIR": f"{log.name}.cache"}
            process = subprocess.Popen(
                [sys.executable, *arguments], stdout=log, stderr=log, env=environment, start_new_session=True
            )
            process.log = Path(log.name)
            try:
                yield process
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()

    with ExitStack() as stack:
        yield lambda *arguments: stack.enter_context(running(*arguments))


@pytest.fixture
def until():
    def wait(condition, seconds=180):
        deadline = time.monotonic() + seconds
        while not (value := condition()):
            assert time.monotonic() < deadline, [log.read_text() for log in Path().glob("process-*.log")]
            time.sleep(0.05)
        return value

    return wait


@pytest.fixture
def start(server):
    """Serve a graph and start a run of it. The worker has no cache, so every step replays the whole history."""

    def begin(graph, given, **options):
        durable = DurableGraph(graph, uuid.uuid4().hex)
        stop = server.serve(lambda: [durable.worker(server.client, max_cached_workflows=0)])
        run = server(durable.start(server.client, given, id=uuid.uuid4().hex, **options))
        run.durable, run.stop_worker = durable, stop
        return run

    return begin
