"""A trained program against a prompted one on SNIPS: python -m benchmarks.training PROMPTED.json TRAINED.json

Both come from `kit compile evals/snips_tools.py`, and both answer the same validation rows, with no reply replayed.
"""

import argparse
import random
import time

import dspy

import kit


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompted")
    parser.add_argument("trained")
    parser.add_argument("--rows", type=int, default=20)
    args = parser.parse_args()
    from evals.snips_tools import metric, read, task

    dspy.configure_cache(enable_disk_cache=False, enable_memory_cache=False)
    first, *rows = random.Random(0).sample(read("val"), args.rows + 1)
    seconds = {}
    print("| Program | Tokens a row | CPU seconds a row | Against the prompted one |\n| --- | --- | --- | --- |")
    for name in ("prompted", "trained"):
        program = kit.load(vars(args)[name], task.graph, **task.options)
        kit.evaluate(program, metric, [first])  # Loads the model.
        started = time.process_time()
        report = kit.evaluate(program, metric, rows, workers=1)
        seconds[name] = (time.process_time() - started) / len(rows)
        share = seconds[name] / seconds["prompted"]
        print(f"| {name.title()} | {report.per_row['tokens']:.0f} | {seconds[name]:.2f} | {share:.0%} |")


if __name__ == "__main__":
    main()
