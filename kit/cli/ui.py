"""Open the MLflow UI on this project's runs and traces."""

import argparse

from kit.cli import output


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "directory",
        nargs="?",
        metavar="PATH",
        help="a project's folder, a store's folder or a database file (default: mlruns)",
    )
    parser.add_argument(
        "--port", type=int, default=5000, help="the port on 127.0.0.1; 0 takes a free one (default: 5000)"
    )
    parser.add_argument("--json", action="store_true", help="print the address as a JSON object")


def run(args: argparse.Namespace) -> int:
    from kit.tracking.ui import find_store, serve

    def announce(url: str) -> None:
        store, _ = find_store(args.directory)
        text = f"The MLflow UI is at {url} (Ctrl-C stops it)\nIt shows {store.removeprefix('sqlite:///')}"
        output.show(text, {"url": url, "store": store})

    serve(args.directory, args.port, announce)
    return 0
