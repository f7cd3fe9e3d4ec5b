"""What a pool costs a call, and what a shortcut passes on: `KIT_DATA=FOLDER python -m benchmarks.nearest`.

No language model is called. The first table needs no data. The second needs two data sets with the columns text and a
label, such as those of evals/banking77.py and evals/snips.py: each is trained on, and asked the other's texts.
"""

import argparse
import os
import random
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import fmean

import numpy as np

import kit
from kit.bridge.nearest.index import Embedder, Index, packed, unit
from kit.bridge.nearest.lookup import sure_label
from kit.bridge.tuning import Pool
from kit.evaluation.statistics import mean_interval
from kit.models import embedders
from kit.optimize.race.shortcuts import train_shortcuts

WORDS = "my card was lost and I need a new one how long does the transfer take to arrive in another account".split()  # noqa: SIM905
CALLS = 200


def milliseconds(work: Callable[[str], object], texts: Sequence[str]) -> float:
    started = time.process_time()
    for text in texts:
        work(text)
    return 1000 * (time.process_time() - started) / len(texts)


def speed_row(name: str, rows: int) -> str:
    """The pool's vectors are random, which a search does not notice."""
    rng, embedder = random.Random(rows), embedders.embedder(name)
    texts = [" ".join(rng.choices(WORDS, k=12)) for _ in range(CALLS)]
    vectors = np.random.default_rng(0).integers(-127, 128, (rows, len(embedder.vector("Start."))), np.int8)
    demos = [{"request": f"row {number}", "reply": "-"} for number in range(rows)]
    index = Index(Pool(embedder=embedder.name, demos=demos, vectors=packed(vectors)), embedder)
    embedding = milliseconds(embedder.vector, texts)
    search = milliseconds(lambda text: index.nearest(index.similarities(text), 8, [text]), texts)
    return f"| `{name}` | {rows:,} | {embedding:.2f} | {search:.2f} |"


def labelled(folder: Path, split: str) -> list[tuple[str, str]]:
    return [(row.text, *row.labels().values()) for row in kit.examples(folder / f"{split}.csv", inputs="text")]


def shortcut_row(own: Path, other: Path, split: str, embedder: Embedder) -> str:
    train, asked = labelled(own, "train"), labelled(own, split)
    vectors = embedder.vectors([text for text, _ in train])
    demos = [{"request": text, "reply": label} for text, label in train]
    index = Index(Pool(embedder=embedder.name, demos=demos, vectors=packed(vectors)), embedder)
    shortcut = train_shortcuts(unit(vectors), [{"reply": label} for _, label in train])[0].shortcut

    def answer(text: str) -> str | None:
        found = sure_label(shortcut, index, text, index.similarities(text))
        return found and found[0]["reply"]

    nearest = [float(index.nearest(index.similarities(text), 1)[0]["reply"] == label) for text, label in asked]
    right = [given == label for text, label in asked if (given := answer(text))]
    passed_on = fmean(answer(text) is None for text, _ in labelled(other, split))
    low, high = mean_interval(nearest)
    shares = " | ".join(f"{share:.1%}" for share in (len(right) / len(asked), fmean(right), passed_on))
    return f"| {own.name} | {fmean(nearest):.1%} ({low:.1%} to {high:.1%}) | {shares} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="*", default=["banking77", "snips"], help="two folders in KIT_DATA")
    parser.add_argument("--split", default="test")
    args = parser.parse_args()
    print("| Embedder | Pool | CPU ms to embed 12 words | CPU ms to search |\n| --- | --- | --- | --- |")
    for name, rows in (("local", 10_000), ("local", 100_000), ("lexical", 10_000)):
        print(speed_row(name, rows), flush=True)
    if data := os.environ.get("KIT_DATA"):
        first, second = (Path(data, name) for name in args.sets)
        print("\n| Trained on | The nearest row's label | Shortcut answers | Rightly | Other set's texts passed on |")
        print("| --- " * 5 + "|")
        for pair in ((first, second), (second, first)):
            print(shortcut_row(*pair, args.split, embedders.embedder("local")), flush=True)


if __name__ == "__main__":
    main()
