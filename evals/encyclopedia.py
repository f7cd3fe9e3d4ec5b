"""A seeded encyclopedia of made-up companies, people and cities, so that no model knows the answers."""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

PRODUCTS = ["bicycles", "candles", "clocks", "gloves", "kettles", "lamps", "mirrors", "pianos", "ropes", "tents"]
SUBJECTS = ["astronomy", "biology", "chemistry", "economics", "geology", "history", "law", "medicine", "music"]
FOODS = ["apples", "cheese", "cherries", "honey", "lemons", "olives", "oysters", "plums", "tea", "walnuts"]
_SYLLABLES = [
    ["Bar", "Cal", "Dor", "Fen", "Gal", "Hal", "Kel", "Lor", "Mar", "Nor", "Pel", "Ros", "Sel", "Tor", "Val", "Wen"],
    ["b", "d", "g", "k", "m", "n", "t", "v"],
    ["an", "el", "ia", "ick", "in", "o", "on", "or", "ow", "us"],
]


@dataclass(frozen=True)
class Encyclopedia:
    passages: dict[str, str]
    questions: list[dict[str, str]]
    """One a company, with the six kinds in turn. No two share a company, a person or a city."""


def generate(companies: int, seed: int = 0) -> Encyclopedia:
    rng = random.Random(seed)
    names = ["".join(parts) for parts in product(*_SYLLABLES)]
    unused = iter(rng.sample(names, len(names)))
    book = Encyclopedia({}, [])
    for number in range(companies):
        passages, questions = _company(rng, unused)
        question, answer = questions[number % len(questions)]
        book.passages.update(passages)
        book.questions.append({"question": question, "answer": answer})
    return book


def _company(rng: random.Random, names: Iterator[str]) -> tuple[dict[str, str], list[tuple[str, str]]]:
    company, city, birthplace, river = (next(names) for _ in range(4))
    founder = f"{next(names)} {next(names)}"
    goods, subject, food = rng.choice(PRODUCTS), rng.choice(SUBJECTS), rng.choice(FOODS)
    year = rng.randrange(1900, 2000)
    passages = {
        company: f"{company} makes {goods}. It was founded in {year} by {founder} and is based in {city}.",
        founder: f"{founder} was born in {birthplace} and studied {subject}.",
        city: f"{city} is a city on the river {river}, known for its {food}.",
    }
    questions = [
        (f"Where was the founder of {company} born?", birthplace),
        (f"Which river runs through the city where {company} is based?", river),
        (f"What does {company} make?", goods),
        (f"What did the founder of {company} study?", subject),
        (f"What is the city where {company} is based known for?", food),
        (f"Who founded {company}?", founder),
    ]
    return passages, questions
