import json
from pathlib import Path

import kit
from evals.assistant import task
from kit.testing import scripted_chat_model

ROOT = Path(__file__).parents[2]


def test_the_app_is_plain_langchain():
    source = (ROOT / "graphs/assistant.py").read_text() + (ROOT / "programs/assistant.py").read_text()
    assert "import dspy" not in source and "import kit" not in source


def test_the_tests_wordings_are_in_no_other_split():
    def wording(row):
        words = row.text.replace("?", " ").replace(",", " ").replace(".", " ").split()
        return json.dumps([word for word in words if word not in map(str, row.args.values())])

    assert not set(map(wording, task.test)) & set(map(wording, [*task.train, *task.val]))


def test_an_order_is_graded_and_never_placed():
    row = next(row for row in task.test if row.tool == "order")
    model = scripted_chat_model({"tool_calls": [{"name": "order", "args": row.args}]})
    report = kit.evaluate(task.graph, task.metric, [row], lm=model, **task.options)
    assert report.score == 1 and report.rows[0].prediction.messages[-1].text == "Ordered."
