"""`kit init`"""

import argparse
from pathlib import Path

from kit.cli import options, output
from kit.project import start_project


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("directory", nargs="?", default=".", metavar="DIR")
    options.add_json(parser)


def run(args: argparse.Namespace) -> int:
    created, kept = start_project(args.directory)
    place = Path(args.directory).resolve()
    lines = [f"Created {len(created)} files in {place}" + (f" and kept {len(kept)} of yours." if kept else ".")]
    lines.append("Try, from that folder: kit compile evals/multihop.py")
    output.show("\n".join(lines), {"created": created, "kept": kept})
    return 0
