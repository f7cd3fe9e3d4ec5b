"""Generated requests in many classes, and simulated models that copy the answer of the demo that is most alike."""

import random
import re
import string
from typing import Literal

import dspy

import kit
from kit.testing import scripted_lm
from tests.shapes import chain

METRIC = kit.graders.exact_match("answer")
TOPICS = [f"topic{letter}" for letter in string.ascii_lowercase[:10]]


def words(seed, count):
    rng = random.Random(seed)
    return ["".join(rng.choices(string.ascii_lowercase, k=7)) for _ in range(count)]


def requests(count, seed, language="first"):
    """Each topic has three ways to be asked, which share no word, so a few fixed demos cannot cover them."""
    rng, made = random.Random(seed), []
    for number in range(count):
        topic, way = TOPICS[number % len(TOPICS)], number // len(TOPICS) % 3
        said = rng.sample(words(f"{language} {topic} {way}", 5), 4) + words(f"{seed} {number}", 1)
        made.append({"question": f"ask {' '.join(said)} please", "answer": topic})
    return kit.examples(made, inputs="question")


def splits():
    return {"train": requests(90, 1), "val": requests(30, 2), "test": requests(20, 3)}


def copied(prompt, slips=False):
    """With `slips`, it is wrong on a third of the requests whatever it is shown."""
    text = "\n".join(f"{message.get('content')} {message.get('tool_calls')}" for message in prompt.messages)
    asked = list(re.finditer(r"ask ([a-z ]+) please", text))
    question = set(asked[-1][1].split())
    shown = [(len(question & set(each[1].split())), re.search(r"topic\w\b", text[each.end() :])) for each in asked[:-1]]
    shared, label = max(shown, key=lambda pair: pair[0], default=(0, None))
    return label[0] if shared and label and not (slips and ord(asked[-1][1][-1]) % 3 == 0) else TOPICS[0]


def copier(slips=False):
    return scripted_lm(lambda prompt: {"answer": copied(prompt, slips)})


def classifier(module=dspy.Predict, topics=TOPICS, instructions="Name the topic."):
    signature = dspy.Signature("question -> answer", instructions)
    return chain(("n", kit.node(module(signature.with_updated_fields("answer", type_=Literal[tuple(topics)])))))
