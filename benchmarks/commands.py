"""Each command in a new process, on an input of the usual size and on one ten times as large, with a simulated model.

python -m benchmarks.commands
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import chdir
from pathlib import Path

ROOT = Path(__file__).parents[1]
SCRIPT = """
import kit
from benchmarks.checkpoints import Ours, loop
from benchmarks.overhead import build
from kit.testing import scripted_lm

lm = scripted_lm({{"rewritten": "b"}}, record=False)
task = kit.Task(graph=build({nodes})[0], metric=kit.graders.exact_match("text", "label"), lm=lm)
short = kit.Task(graph=build(1)[0], metric=task.metric, lm=lm)
chat = kit.Task(graph=loop(Ours, None), lm=lm)
"""

Cost = tuple[float, float]  # Seconds and peak megabytes.


def python(*arguments: str) -> Cost:
    started = time.perf_counter()
    environment = os.environ | {"PYTHONPATH": str(ROOT), "DSPY_CACHEDIR": "replies"}
    with Path("out.json").open("w") as out, tempfile.TemporaryFile("w+") as errors:
        process = subprocess.Popen([sys.executable, *arguments], env=environment, stdout=out, stderr=errors)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            errors.seek(0)
            raise SystemExit(f"{arguments} failed:\n{errors.read()[-3000:]}")
    return time.perf_counter() - started, usage.ru_maxrss / 1024


def command(line: str) -> Cost:
    return python("-m", "kit", *line.split(), "--json")


def prepare(times: int) -> None:
    # In a process of its own, because a child's peak memory starts from its parent's.
    import kit
    from benchmarks.checkpoints import many_threads
    from benchmarks.scale import write_rows, write_traces

    Path("job.py").write_text(SCRIPT.format(nodes=5 * times))
    for name, start, count in (("rows", 0, 1000 * times), ("train", 0, 24), ("test", 24, 12)):
        write_rows(f"{name}.csv", range(start, start + count))
    kit.track()
    write_traces(5000 * times)
    many_threads(kit.checkpointer(), 1000 * times)


def measure(times: int) -> Iterator[tuple[str, Cost]]:
    python("-c", f"from benchmarks.commands import prepare; prepare({times})")
    yield "Baseline: import the three libraries", python("-c", "import dspy, langgraph.graph, mlflow")
    small = "--train train.csv --test test.csv --inputs text"
    yield "`kit show`, 5 nodes", command(f"show job.py {small}")
    yield "`kit compile`, 5 nodes", command(f"compile job.py {small}")
    yield "`kit run`, 5 nodes", command("run job.py -i text=a --program tuned/job.json")
    yield "`kit eval`, 12 rows into 5,000 traces", command(f"eval job.py:short {small}")
    yield "`kit eval`, 1,000 rows", command("eval job.py:short --test rows.csv --inputs text --save report.json")
    run = json.loads(Path("out.json").read_text())["run_id"]
    yield "`kit compare`, 1,000 rows", command(f"compare report.json {run}")
    yield "`kit threads list`, 1,000 threads", command("threads list")
    yield "`kit threads show`, 1,000 threads", command("threads show job.py:chat 7")
    yield "`kit threads prune`, 1,000 threads", command("threads prune job.py:chat --older-than 0")


def in_a_new_folder(times: int) -> dict[str, Cost]:
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        return dict(measure(times))


def main() -> None:
    usual, large = in_a_new_folder(1), in_a_new_folder(10)
    print("| Command at its usual size | Seconds | At ten times the size | Growth | Peak MB | At ten times the size |")
    print("| --- " * 6 + "|")
    for name, (seconds, memory) in usual.items():
        longer, more = large[name]
        print(f"| {name} | {seconds:.1f} | {longer:.1f} | {longer / seconds:.1f}x | {memory:.0f} | {more:.0f} |")


if __name__ == "__main__":
    main()
