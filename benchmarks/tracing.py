"""What tracing costs and loses, beside MLflow's autologging: `python -m benchmarks.tracing [speed] [whole]`.

The graph has five nodes and makes three calls to a simulated model. Each line is a new process with a new store, on
64 threads, and the final flush is counted.
"""

import json
import os
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from kit.tracking.environment import MLFLOW_DEFAULTS

# The defaults get one row a thread, because they take minutes for that.
SETUPS = {
    "kit_untraced": ("`kit.evaluate`, tracking off", 512),
    "kit_traced": ("`kit.evaluate`", 512),
    "hand_tuned": ("Hand-tuned autologging", 512),
    "dspy_evaluate": ("`dspy.Evaluate`, default autologging", 64),
    "genai_evaluate": ("`mlflow.genai.evaluate`, default autologging", 64),
}
# A whole trace has ended, and holds its root, the five nodes and the three model calls.
WHOLE = """
SELECT count(*) FROM (
    SELECT 1 FROM spans JOIN trace_info ON request_id = trace_id
    WHERE start_time_unix_nano >= ? AND trace_info.status = 'OK' GROUP BY trace_id
    HAVING sum(parent_span_id IS NULL) = 1 AND sum(type = 'CHAT_MODEL') = 3
    AND sum(name IN ('first_query', 'first_search', 'second_query', 'second_search', 'answer')) = 5
)
"""


def measure(setup: str, rows: int, seconds: float, flush: bool = True) -> dict[str, float]:
    environment = {name: value for name, value in os.environ.items() if not name.startswith("MLFLOW_")}
    environment |= MLFLOW_DEFAULTS | {"PYTHONPATH": str(Path(__file__).parents[1])}
    command = [sys.executable, "-m", "benchmarks.tracing_setups", json.dumps([setup, rows, seconds, flush])]
    with tempfile.TemporaryDirectory() as folder:
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
        if done.returncode:
            raise SystemExit(f"{setup} failed:\n{done.stderr[-3000:]}")
        result = json.loads(Path(folder, "result.json").read_text()) | {"whole": 0}
        if (store := Path(folder, "mlruns/mlflow.db")).exists():
            with closing(sqlite3.connect(store)) as database:
                result["whole"] = database.execute(WHOLE, [result["started"]]).fetchone()[0]
    return result


def speed() -> None:
    results = {setup: measure(setup, rows, 0.2) for setup, (_, rows) in SETUPS.items()}
    kit = results["kit_traced"]
    print("| 200 ms a call | Rows/s | Kit's lead | CPU ms a row | In a second process | Whole traces |")
    print("| --- | --- | --- | --- | --- | --- |")
    for (name, rows), result in zip(SETUPS.values(), results.values(), strict=True):
        rate, cpu = result["rows_per_second"], result["cpu_ms"]
        lead, other = kit["rows_per_second"] / rate, result["other_cpu_ms"]
        print(f"| {name} | {rate:.1f} | {lead:.1f}x | {cpu:.1f} | {other:.1f} | {result['whole']} of {rows} |")


def whole() -> None:
    print("| Plain `invoke`, then exit with no flush | Calls | Whole traces |\n| --- | --- | --- |")
    for name, setup, calls in (("`kit.track()`", "kit_invoke", 1000), ("Default autologging", "stock_invoke", 300)):
        print(f"| {name} | {calls} | {measure(setup, calls, 0, flush=False)['whole']} |")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (speed, whole)}
    for name in sys.argv[1:] or parts:
        parts[name]()
        print()
