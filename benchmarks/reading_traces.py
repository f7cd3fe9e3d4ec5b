"""Rows from 5,000 and from 50,000 traces: CPU time and peak memory, beside MLflow's own search for all of them.

A real agent (on a scripted model) writes two traces, one with a thumb. SQL then copies them, one thumb in twenty.
"""

import argparse
import json
import os
import resource
import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import chdir, closing
from pathlib import Path
from typing import Any

import kit

SIZES, ONE_IN = (5_000, 50_000), 20
TABLES = {"trace_info": "request_id", "trace_tags": "request_id", "trace_request_metadata": "request_id"}
TABLES |= {"spans": "trace_id", "assessments": "trace_id"}


def write_originals() -> list[str]:
    import mlflow
    from langchain.agents import create_agent

    from kit.testing import scripted_chat_model
    from kit.tracking import untrack

    kit.track()
    agent: Any = create_agent(scripted_chat_model("Order NUMBER is on its way."))
    ids = []
    for _ in range(2):
        agent.invoke({"messages": "Where is order NUMBER?"}, {"configurable": {"thread_id": "thread NUMBER"}})
        ids.append(str(mlflow.get_last_active_trace_id()))
    mlflow.log_feedback(trace_id=ids[1], name="user_feedback", value=True)
    untrack()
    return ids


def copy(plain: str, thumbed: str, start: int, stop: int) -> None:
    numbers = f"WITH RECURSIVE numbers(n) AS (SELECT {start} UNION ALL SELECT n + 1 FROM numbers WHERE n + 1 < {stop})"
    with closing(sqlite3.connect("mlruns/mlflow.db")) as database, database:
        for table, key in TABLES.items():
            columns = {row[1]: row[2] for row in database.execute(f"PRAGMA table_info({table})")}
            changed = {
                name: f"replace(replace({name}, {key}, printf('tr-%032d', n)), 'NUMBER', n)"
                for name, kind in columns.items()
                if "CHAR" in kind or "TEXT" in kind
            }
            changed |= {"timestamp_ms": "timestamp_ms + 100 * n", "assessment_id": "assessment_id || n"}
            values = ", ".join(changed.get(name, name) for name in columns)
            source = f"numbers CROSS JOIN {table} ON {key} = iif(n % {ONE_IN}, ?, ?)"
            into = f"INSERT INTO {table} ({', '.join(columns)})"
            database.execute(f"{into} {numbers} SELECT {values} FROM {source}", (plain, thumbed))


def measure(reader: str) -> dict[str, float]:
    """In a process of its own, after the imports and after the store has been opened."""
    import mlflow

    read = kit.examples_from_traces
    mlflow.set_tracking_uri("sqlite:///mlruns/mlflow.db")
    mlflow.set_experiment(Path.cwd().name)
    mlflow.search_traces(max_results=1, return_type="list")
    memory, started = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.process_time()
    found = read() if reader == "kit" else mlflow.search_traces(return_type="list")
    seconds, peak = time.process_time() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return {"found": len(found), "seconds": seconds, "added": (peak - memory) / 1024, "peak": peak / 1024}


def in_a_process(*arguments: str) -> dict[str, float]:
    paths = {"PYTHONPATH": str(Path(__file__).parents[1])}
    command = [sys.executable, "-m", __spec__.name, *arguments]
    return json.loads(subprocess.run(command, env=os.environ | paths, stdout=subprocess.PIPE, check=True).stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--step", choices=("write", "kit", "mlflow"), help=argparse.SUPPRESS)
    if step := parser.parse_args().step:
        print(json.dumps(dict.fromkeys(write_originals(), 0) if step == "write" else measure(step)))
        return
    os.environ.pop("MLFLOW_TRACKING_URI", None)
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        plain, thumbed = in_a_process("--step", "write")
        copy(plain, thumbed, 2, SIZES[0])
        small, baseline = in_a_process("--step", "kit"), in_a_process("--step", "mlflow")
        copy(plain, thumbed, *SIZES)
        large = in_a_process("--step", "kit")
    print("| Reader | Traces | Returned | CPU seconds | Against the baseline | Peak MB | Of which added by reading |")
    print("| --- | --- | --- | --- | --- | --- | --- |")
    ours = "`kit.examples_from_traces`"
    lines = [("Baseline: `mlflow.search_traces`", SIZES[0], baseline), (ours, SIZES[0], small), (ours, SIZES[1], large)]
    for name, size, each in lines:
        times = f"{each['seconds']:.1f} | {each['seconds'] / baseline['seconds']:.2f}x"
        print(f"| {name} | {size:,} | {each['found']:,} | {times} | {each['peak']:.0f} | {each['added']:.0f} |")


if __name__ == "__main__":
    main()
