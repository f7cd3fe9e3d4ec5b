"""How a thread, its stream and a replay read on a terminal."""

import argparse
import json
import shlex
import sys
from datetime import datetime
from typing import TYPE_CHECKING, Any

from kit.cli import output
from kit.redaction import redact, redact_value
from kit.values import plain

if TYPE_CHECKING:
    from kit.evaluation.replay import Action, Replay
    from kit.runtime.checkpoints.history import Moment
    from kit.runtime.threads import Thread
    from kit.runtime.threads_requests import Request

_PREVIEW = 300
_VERBS = {"approval": "approve", "review": "approve", "unknown_effect": "settle", "question": "resume"}
_OTHER_WAYS = {
    "approve": "(or reject, or edit --set ARG=VALUE)",
    "settle": "with --result VALUE, --retry or --give-up",
    "resume": "with --answer VALUE (or approve, or reject)",
}


def inert(text: str, keep: str = "") -> str:
    """A model's text must not move the cursor or reorder the line that someone is about to approve."""
    return "".join(c if c.isprintable() or c in keep else c.encode("unicode_escape").decode() for c in text)


def in_full(value: Any) -> str:
    if isinstance(value, list) and value and hasattr(value[-1], "content"):
        earlier = f"({len(value) - 1} earlier) " if len(value) > 1 else ""
        return f"{earlier}{value[-1].type}: {in_full(value[-1].content or getattr(value[-1], 'tool_calls', ''))}"
    return inert(
        redact(value) if isinstance(value, str) else json.dumps(redact_value(plain(value)), ensure_ascii=False)
    )


def preview(value: Any) -> str:
    text = in_full(value)
    return text if len(text) <= _PREVIEW else f"{text[:_PREVIEW]}... ({len(text):,} characters)"


def table(header: tuple[str, ...], rows: list[tuple[Any, ...]]) -> str:
    cells = [header, *([inert(str(cell)) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in cells)


def when(time: datetime) -> str:
    return f"{time.astimezone():%Y-%m-%d %H:%M:%S}"


class Stream:
    """Prints tokens as they come, and a line for each thing that a node wrote."""

    def __init__(self, as_json: bool) -> None:
        self._file = sys.stderr if as_json else output.results()
        self._open_line: tuple[str, str] | None = None
        self._streamed: set[tuple[str, str]] = set()

    def __call__(self, namespace: tuple[str, ...], mode: str, chunk: Any) -> None:
        outer = "".join(f"{part.partition(':')[0]}/" for part in namespace)
        if mode == "messages":
            if chunk[0].type == "AIMessageChunk" and chunk[0].text:
                self._token(outer + chunk[1]["langgraph_node"], "messages", chunk[0].text)
        elif mode == "updates":
            for node, update in chunk.items():
                if not node.startswith("__"):
                    self._update(outer + node, update)
        elif isinstance(chunk, dict) and chunk.keys() == {"node", "field", "token"}:
            self._token(chunk["node"], chunk["field"], chunk["token"])
        else:
            self._line(preview(chunk))

    def _token(self, node: str, field: str, token: str) -> None:
        if self._open_line != (node, field):
            self.end_line()
            self._open_line = (node, field)
            self._streamed.add((node, field))
            self._file.write(f"[{node}] {field}: ")
        print(inert(redact(token), keep="\n\t"), end="", file=self._file, flush=True)

    def _update(self, node: str, update: Any) -> None:
        from langgraph.types import Overwrite

        written = update if isinstance(update, dict) else {} if update is None else {"output": update}
        for key, value in written.items():
            if (node, key) not in self._streamed:
                self._line(f"[{node}] {key}: {preview(value.value if isinstance(value, Overwrite) else value)}")
            self._streamed.discard((node, key))
        if not written:
            self._line(f"[{node}]")

    def _line(self, text: str) -> None:
        self.end_line()
        print(text, file=self._file, flush=True)

    def end_line(self) -> None:
        if self._open_line:
            print(file=self._file, flush=True)
        self._open_line = None


def show_thread(args: argparse.Namespace, thread: Thread, history: list[Moment] | None = None) -> None:
    values = thread.values if isinstance(thread.values, dict) else {"output": thread.values}
    lines = [f"Thread {inert(thread.id)}: {thread.status}"]
    lines += [f"  {key}: {(in_full if thread.status == 'done' else preview)(value)}" for key, value in values.items()]
    lines += [f"Error in {inert(thread.error)}"] if thread.error else []
    if thread.program and not args.runs_tuned and thread.status != "done":
        # A pasted command must not go on with the untuned prompts.
        args = argparse.Namespace(**vars(args) | {"program": "FILE.json"})
        lines += [f"It last ran with the program {thread.program}. Give that file as --program."]
    for request in thread.waiting:
        lines += _request_lines(args, thread.id, request)
    if thread.status not in ("done", "running") and not thread.waiting:
        lines += [
            f"Next: {', '.join(thread.next) or 'the end of this step'}",
            f"  {command(args, 'resume', thread.id)}",
        ]
    if history is not None:
        rows = [(at.step, at.checkpoint[-8:], when(at.time), at.source, ", ".join(at.next)) for at in history]
        lines += ["", table(("step", "checkpoint", "time", "source", "next"), rows)]
    output.show("\n".join(lines), plain(thread) | ({} if history is None else {"history": plain(history)}))


def _request_lines(args: argparse.Namespace, thread_id: str, request: Request) -> list[str]:
    verb, asked = _VERBS[request.kind], request.value
    if request.kind in ("approval", "unknown_effect"):
        notes = [f"{key}: {in_full(asked[key])}" for key in ("context", "problem", "reason", "key") if key in asked]
        question = "Approve" if request.kind == "approval" else "Unknown whether this ran:"
        lines = [f"{question} {asked['tool']} {in_full(asked['args'])}", *(f"  {note}" for note in notes)]
    else:
        lines = [f"Node {request.node} asks: {in_full(asked)}"]
    return [*lines, f"  {command(args, verb, thread_id, '--request', request.id[:8])}", f"  {_OTHER_WAYS[verb]}"]


def command(args: argparse.Namespace, verb: str, thread_id: str, *more: str) -> str:
    """The command that goes on with the same program, model and database."""
    words = ["kit", "threads", verb, args.task, thread_id, *more]
    for name in ("program", "db", "lm", "base_url", "temperature"):
        if (given := getattr(args, name)) is not None:
            words += [f"--{name.replace('_', '-')}", "URL" if name == "db" and "://" in given else str(given)]
    words += ["--price", *map(str, args.price)] if args.price else []
    for setting in args.context:
        words += ["--context", setting]
    return inert(shlex.join(words))


def show_replay(result: Replay) -> None:
    is_compared = result.actions[0].difference is not None if result.actions else False
    header = ("action", "as it was", *(("with the change", "difference", "verdict") if is_compared else ()))
    lines = [
        f"{result.trials} trials from checkpoint {result.checkpoint[-8:]}, with 95% intervals",
        table(header, [_action_row(action) for action in result.actions]),
        str(result.usage),
    ]
    actions = [plain(action) | {"verdict": action.verdict if is_compared else None} for action in result.actions]
    output.show("\n".join(lines), {**vars(result), "actions": actions, "usage": result.usage.to_dict()})


def _action_row(action: Action) -> tuple[str, ...]:
    def share(rate: Any, interval: Any, sign: str = "") -> str:
        return f"{rate:{sign}.0%} ({interval[0]:{sign}.0%} to {interval[1]:{sign}.0%})"

    row = (action.name, share(action.rate, action.interval))
    if action.difference is None:
        return row
    difference = share(action.difference, action.difference_interval, "+")
    return (*row, share(action.changed_rate, action.changed_interval), difference, action.verdict)
