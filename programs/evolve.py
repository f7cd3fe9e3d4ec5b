"""A proposer that writes a question answerer as code, the folder that it learns from, and what its code may call."""

import itertools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

import dspy
import pydantic

import kit
from kit.files import write_atomically
from programs import sandbox
from programs.search import Search

FIRST = """def answer(question):
    return ask("Answer the question from the context.", search(question), question)
"""
MAX_TEXT = 4000
SHOWN_CANDIDATES, SHOWN_FAILURES = 4, 2


class Problem(NamedTuple):
    """All that a search is given. The answers to `questions` stay with the grader."""

    passages: dict[str, str]
    practice: list[dict[str, str]]  # Questions with their answers.
    questions: list[str]


class Candidate(TypedDict):
    name: str
    source: str


class Propose(dspy.Signature):
    """Write a better Python function answer(question), which returns a short text. It can call only
    search(query, count=1), which returns a list of passages, and ask(instruction, passages, question), which returns
    a model's reply."""

    earlier: str = dspy.InputField(desc="Earlier candidates, with their scores and some of their failures.")
    source: str = dspy.OutputField()


class Ask(dspy.Signature):
    """Follow the instruction."""

    context: str = dspy.InputField()
    question: str = dspy.InputField()
    instruction: str = dspy.InputField()
    reply: str = dspy.OutputField()


class Answerer(dspy.Module):
    """Runs a candidate on one question. Returns its answer, and a trace of its calls."""

    def __init__(self) -> None:
        super().__init__()
        self.ask = dspy.Predict(Ask)

    def forward(self, source: str, question: str, find: Search) -> dspy.Prediction:
        trace: list[str] = []

        def search(query: str, count: int = 1) -> list[str]:
            found: list[str] = []
            for _ in range(min(count, 5)):
                found += find(query[:MAX_TEXT], skip=found)
            trace.append(f"search({query!r:.200}) -> {found}")
            return found

        def ask(instruction: str, passages: list[str], question: str) -> str:
            given = {"context": "\n".join(passages), "question": question, "instruction": instruction}
            try:
                reply = self.ask(**{name: text[:MAX_TEXT] for name, text in given.items()}).reply
            except dspy.AdapterParseError, dspy.ContextWindowExceededError:
                raise sandbox.CodeFailed("The model gave no usable reply.") from None
            trace.append(f"ask({instruction!r:.200}) -> {reply!r:.200}")
            return reply

        functions = {"search": _checked(search), "ask": _checked(ask)}
        try:
            answer = sandbox.run(f"{source}\nstr(answer(question))[:200]", {"question": question}, functions)
        except sandbox.CodeFailed as error:
            return dspy.Prediction(answer="", trace=[*trace, f"failed: {error}"])
        return dspy.Prediction(answer=answer if isinstance(answer, str) else "", trace=trace)


def _checked(function: Callable[..., Any]) -> Callable[..., Any]:
    """Arguments of the wrong type are the code's fault."""
    validated = pydantic.validate_call(function)

    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return validated(*args, **kwargs)
        except pydantic.ValidationError as error:
            [first, *_] = error.errors()
            raise sandbox.CodeFailed(f"{function.__name__}, argument {first['loc'][0]}: {first['msg']}") from None

    return call


@kit.tool(approve=True, max_output=None)
def admit(folder: str, source: str) -> Candidate:
    """Add this code to the folder as the next candidate, and let it run."""
    return add(folder, source)


def add(folder: str, source: str) -> Candidate:
    for number in itertools.count():
        try:
            (home := Path(folder, f"{number:03}")).mkdir(parents=True)
            break
        except FileExistsError:
            continue
    write_atomically(home / "candidate.py", source)
    return Candidate(name=home.name, source=source)


def record(folder: str, candidate: Candidate, score: float, runs: list[dict[str, Any]]) -> None:
    write_atomically(
        Path(folder, candidate["name"], "result.json"), json.dumps({"score": score, "runs": runs}, indent=2)
    )


def read_earlier(folder: str) -> str:
    """The best candidates and the latest, as text for the proposer. No code is ever run from the folder."""
    results = {file.parent: json.loads(file.read_bytes()) for file in sorted(Path(folder).glob("*/result.json"))}
    best = sorted(results, key=lambda home: -results[home]["score"])[: SHOWN_CANDIDATES - 1]
    lines = []
    for home in sorted({*best, *list(results)[-1:]}):
        source = (home / "candidate.py").read_text(encoding="utf-8")[:MAX_TEXT]
        lines += [f"Candidate {home.name} scored {results[home]['score']:.0%}:", source.strip()]
        for run in [run for run in results[home]["runs"] if not run["right"]][:SHOWN_FAILURES]:
            lines += [f"It answered {run['question']!r} with {run['said']!r}, not {run['answer']!r}:", *run["trace"]]
    return "\n".join(lines)
