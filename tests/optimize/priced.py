"""Two scripted models' replies and prices. Logged models import this file, so it imports no key."""

DEAR, CHEAP = (10, 30), (0.1, 0.3)


def able(prompt):
    text = str(next(iter(prompt.inputs.values())))
    return {name: text.upper() if name == "answer" else text for name in prompt.output_fields}


def only_picks(prompt):
    return able(prompt) if "topic" in prompt.output_fields else {"answer": "?"}
