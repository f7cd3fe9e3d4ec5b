"""Questions and follow-ups about made-up companies and their founders: kit compile evals/search.py

Two `kit run evals/search.py --thread chat -i question=...` commands make two turns of one conversation.
"""

import re
from typing import Any

import dspy
from langchain_core.messages import convert_to_messages

import kit
from evals.encyclopedia import generate
from evals.splits import cut
from graphs.search import build
from programs.conversation import recent
from programs.search import Search

TRAIN, VAL, TEST = 24, 12, 18
COMPANY = re.compile(r"(?P<company>\w+) makes (?P<goods>\w+)\. It was founded in (?P<year>\d+) by (?P<founder>\w+ \w+)")
PERSON = re.compile(r"born in (?P<birthplace>\w+) and studied (?P<subject>\w+)")
# The turn before, the question, whom it is about, and the answer. A company of the last kind is in no source.
KINDS = [
    ((), "What does {company} make?", "company", "goods"),
    (("What does {company} make?", "{goods}"), "In what year was it founded?", "company", "year"),
    ((), "Where was {founder} born?", "founder", "birthplace"),
    (("Who founded {company}?", "{founder}"), "What did they study?", "founder", "subject"),
    (("When was {company} founded?", "{year}"), "Who founded it?", "company", "founder"),
    ((), "Who owns {company}?", "company", None),
]


def row(number: int, facts: dict[str, str], book: dict[str, str]) -> dict[str, Any]:
    earlier, question, about, asked = KINDS[number % len(KINDS)]
    turn = zip(("user", "assistant"), earlier, strict=False)
    messages = [{"role": role, "content": text.format(**facts)} for role, text in turn]
    labels = {"messages": messages, "history": recent(convert_to_messages(messages)), "query": facts[about]}
    labels["question"] = question.format(**facts)
    if asked is None:
        return labels | {"guess": "I do not know."}
    return labels | {"passages": book[facts[about]], "answer": facts[asked]}


def metric(example: dspy.Example, prediction: dspy.Prediction) -> Any:
    """The right answer, citing the passage that holds it. If there is none, the reply must say so."""
    reply = prediction.messages[-1].text
    if example.get("answer") is None:
        return dspy.Prediction(score=reply.startswith("Nothing found"), feedback=f"No source covers this: {reply}")
    if example.passages not in reply:
        return dspy.Prediction(score=0, feedback=f"The query should be {example.query!r}, to find: {example.passages}")
    return kit.graders.exact_match()(example, prediction)


def sample(seed: int = 0, test: int = TEST) -> dict[str, Any]:
    """The splits, and a graph whose sources hold what they ask about."""
    book = generate(TRAIN + VAL + test, seed).passages
    firms = [match.groupdict() for text in book.values() if (match := COMPANY.match(text))]
    everything = [firm | next(PERSON.finditer(book[firm["founder"]])).groupdict() for firm in firms]
    rows = kit.examples([row(*pair, book) for pair in enumerate(everything)], inputs=["messages", "question"])
    known = [facts for facts, labels in zip(everything, rows, strict=True) if "answer" in labels]
    companies, people = ({facts[key]: book[facts[key]] for facts in known} for key in ("company", "founder"))
    sources = {"companies": Search(lambda: companies), "people": Search(lambda: people)}
    return cut(rows, TRAIN, VAL) | {"graph": build(sources, checkpointer=kit.checkpointer(".kit/threads.db"))}


task = kit.Task(metric=metric, lm=kit.lm("local", max_tokens=24), **sample())
graph = task.graph
