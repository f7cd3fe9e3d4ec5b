"""A trained program against prompted ones on SNIPS: python -m benchmarks.training TRAINED.json --prompted FILE.json

The files come from `kit compile evals/snips_tools.py`. All answer the same validation rows, with no reply replayed.
"""

import argparse
import random
import time

import dspy

import kit


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompted")
    parser.add_argument("trained")
    parser.add_argument("--rows", type=int, default=20)
    args = parser.parse_args()
    from evals.snips_tools import metric, read, task

    dspy.configure_cache(enable_disk_cache=False, enable_memory_cache=False)
    first, *rows = random.Random(0).sample(read("val"), args.rows + 1)
    files = {"Uncompiled": None, **({"Prompted": args.prompted} if args.prompted else {}), "Trained": args.trained}
    seconds = {}
    print("| Program | Tokens a row | CPU seconds a row | Against the uncompiled |\n| --- | --- | --- | --- |")
    for name, file in files.items():
        program = kit.GraphProgram(task.graph, **task.options)
        program = program.load(file) if file else program
        kit.evaluate(program, metric, [first])  # Loads the model.
        started = time.process_time()
        report = kit.evaluate(program, metric, rows, workers=1)
        seconds[name] = (time.process_time() - started) / len(rows)
        share = seconds[name] / seconds["Uncompiled"]
        print(f"| {name} | {report.per_row['tokens']:.0f} | {seconds[name]:.2f} | {share:.0%} |")


if __name__ == "__main__":
    main()
