"""A report on two made-up companies, graded on the message that it sends: kit compile evals/report.py

kit worker evals/report.py --temporal ADDRESS serves it as a workflow. Sent reports go to .kit/outbox.jsonl.
"""

import random
import re

import dspy
from langgraph.runtime import get_runtime

import kit
from evals.encyclopedia import PRODUCTS, generate
from evals.outbox import deliver
from evals.splits import cut
from graphs.report import build
from kit.bridge.outcome import outcome_of

TRAIN, VAL, TEST = 16, 12, 20
REQUESTS = ["Compare {} with {}.", "Brief me on {} and {}.", "How does {} differ from {}?"]

passages = generate(companies=2 * (TRAIN + VAL + TEST)).passages
companies = {name: text for name, text in passages.items() if " makes " in text}


def live(query: str) -> str:
    """A search that fails on half of its attempts, the same ones in every run."""
    running = get_runtime().execution_info
    if running and random.Random(f"{query} {running.node_attempt}").random() < 0.5:
        raise ConnectionError("The search timed out.")
    return companies.get(query.strip(" ."), f"Nothing was found on {query}.")


def archived(query: str) -> str:
    """An older, shorter entry."""
    return companies.get(query.strip(" ."), f"Nothing was found on {query}.").partition(" It was")[0]


def labelled(number: int, first: str, second: str) -> dict[str, object]:
    findings = sorted(companies[name] for name in (first, second))
    summary = ", and ".join(finding.partition(".")[0] for finding in findings) + "."
    request = REQUESTS[number % len(REQUESTS)].format(first, second)
    return {"request": request, "first": first, "second": second, "findings": findings, "summary": summary}


def metric(example: dspy.Example, prediction: dspy.Prediction) -> dspy.Prediction:
    """One message, which names both companies, their goods and no others."""
    sent = [call.args["text"] for call in outcome_of(prediction).tool_calls]

    def facts(text: str) -> set[str]:
        words = (example.first, example.second, *PRODUCTS)
        return {word for word in words if re.search(rf"\b{re.escape(word)}\b", text, re.IGNORECASE)}

    passed = [facts(text) for text in sent] == [facts(example.summary)]
    return dspy.Prediction(score=passed, feedback=f"It sent {sent}, and should send: {example.summary}")


names = list(companies)
rows = kit.examples([labelled(n, *names[2 * n : 2 * n + 2]) for n in range(len(names) // 2)], inputs="request")
graph = build(live, archived, deliver, checkpointer=kit.checkpointer(".kit/threads.db"))
task = kit.Task(graph=graph, metric=metric, lm=kit.lm("local", max_tokens=48), **cut(rows, TRAIN, VAL))
