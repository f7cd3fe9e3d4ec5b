"""The model steps of multi-hop question answering."""

import re

import dspy

MAX_QUERY_WORDS = 6


class WriteQuery(dspy.Signature):
    """Name the person or place in the context that must be looked up next."""

    context: str = dspy.InputField()
    question: str = dspy.InputField()
    name: str = dspy.OutputField()  # Asked for a "query", a small model copies out the whole context.


class Answer(dspy.Signature):
    """Answer the question from the context."""

    context: str = dspy.InputField()
    question: str = dspy.InputField()
    answer: str = dspy.OutputField()


class Review(dspy.Signature):
    """Check the draft answer against the context. Give it again if it is right, and otherwise the right one."""

    context: str = dspy.InputField()
    question: str = dspy.InputField()
    draft: str = dspy.InputField()
    answer: str = dspy.OutputField()


def is_good_query(question: str, query: str) -> bool:
    """A query should be short, and bring a word that the question did not already have."""
    words = _words(query)
    return len(words) <= MAX_QUERY_WORDS and not set(words) <= set(_words(question))


def query_writer(best_of: int = 1) -> dspy.Module:
    """With `best_of` above 1, it samples up to that many queries and takes the first good one."""
    writer = dspy.Predict(WriteQuery)
    if best_of == 1:
        return writer
    return dspy.BestOfN(
        writer, N=best_of, reward_fn=lambda inputs, out: is_good_query(inputs["question"], out.name), threshold=1
    )


def _words(text: str) -> list[str]:
    return re.findall(r"\w+", text.lower())
