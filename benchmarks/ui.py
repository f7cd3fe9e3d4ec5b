"""How soon `kit ui` answers and how much memory it takes, beside `mlflow ui`: `python -m benchmarks.ui`."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import suppress
from pathlib import Path

import psutil

from kit import tracking
from kit.tracking.environment import MLFLOW_DEFAULTS
from kit.tracking.location import sqlite_uri

SETTLE_SECONDS = 20


def measure(command: list[str], folder: Path) -> tuple[float, float, int]:
    """Seconds until the store's experiments are served, then megabytes (PSS) and processes once all have started."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    quiet = subprocess.DEVNULL
    started = time.perf_counter()
    server = subprocess.Popen(
        [*command, "--port", str(port)],
        cwd=folder,
        env=os.environ | MLFLOW_DEFAULTS,
        stdout=quiet,
        stderr=quiet,
        start_new_session=True,
    )
    try:
        while not _answers(port):
            if server.poll() is not None:
                raise SystemExit(f"{command} stopped with code {server.returncode}.")
            time.sleep(0.05)
        seconds = time.perf_counter() - started
        time.sleep(SETTLE_SECONDS)
        processes = [psutil.Process(server.pid), *psutil.Process(server.pid).children(recursive=True)]
        return seconds, sum(each.memory_full_info().pss for each in processes) / 2**20, len(processes)
    finally:
        with suppress(psutil.NoSuchProcess):
            children = psutil.Process(server.pid).children(recursive=True)
            os.killpg(server.pid, signal.SIGKILL)
            for child in children:
                with suppress(psutil.NoSuchProcess):
                    child.kill()
        server.wait()


def _answers(port: int) -> bool:
    try:
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/api/2.0/mlflow/experiments/search?max_results=9"):
            return True
    except OSError:
        return False


def main() -> None:
    scripts = Path(sys.executable).parent
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name).resolve()
        tracking.track(folder / "mlruns")
        tracking.untrack()
        ours = measure([str(scripts / "kit"), "ui"], folder)
        stock = measure([str(scripts / "mlflow"), "ui", "--backend-store-uri", sqlite_uri(folder / "mlruns")], folder)
    print("| Command | Seconds to first answer | Memory, MB | Processes |\n| --- | --- | --- | --- |")
    for command, (seconds, memory, processes) in (("kit ui", ours), ("mlflow ui", stock)):
        print(f"| `{command}` | {seconds:.1f} | {memory:.0f} | {processes} |")
    print(f"| Ratio | {stock[0] / ours[0]:.1f}x | {stock[1] / ours[1]:.1f}x | |")


if __name__ == "__main__":
    main()
