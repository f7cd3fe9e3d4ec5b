import asyncio
import json
from pathlib import Path

import dspy
import pytest

import kit
from evals import multihop_options
from evals.lessons.simulated import Reader
from kit.bridge.catalog import ProgramMismatch
from kit.testing import scripted_chat_model, scripted_lm
from tests.shapes import chain, exact, rows

SPLITS = {"train": rows(12), "val": rows(12, 100), "test": rows(12, 200)}
SPACE = {"draft": [False, True], "echo": [False, True]}


def build(draft=False, echo=False):
    """`draft` adds a model step that the answer depends on. `echo` adds one that changes nothing."""

    def answer(state):
        return {"answer": state.get("topic", "?")}

    steps = [("draft", kit.node(dspy.Predict("question -> topic")))] * draft + [("answer", answer)]
    ask = dspy.Predict("question -> note")
    return chain(*steps, *[("echo", lambda state: ask(question=state["question"]) and None)] * echo, ("ask", _ask))


_ALWAYS = dspy.Predict("question -> remark")


def _ask(state):
    _ALWAYS(question=state["question"])


def improves_with_demos(prompt):
    """Right on a third of the rows, and on all once it has demos."""
    question = prompt.inputs["question"]
    knows = prompt.demos or int(question.removeprefix("word")) % 3 == 0
    return {"topic": question.upper() if knows else "?", "note": "ok", "remark": "ok"}


@pytest.fixture(autouse=True)
def model():
    with dspy.context(lm=(lm := scripted_lm(improves_with_demos))):
        yield lm


def compiled(graph=build, space=SPACE, **options):
    return kit.compile(graph, exact, space=space, **SPLITS | options)


@pytest.mark.parametrize("seed", range(2))
def test_a_step_that_helps_is_added_and_tuned_and_one_that_does_not_is_left_out(seed):
    result = compiled(seed=seed)
    assert result.program.graph_options == {"draft": True, "echo": False}
    assert (result.before.score, result.after.score, result.comparison.verdict) == (0, 1, "better")
    assert {site.node for site in result.program.sites} == {"draft", "ask"}
    assert "draft=True (was False), echo=False" in str(result)


def test_the_saved_program_rebuilds_the_graph_that_was_tested(model):
    program = compiled().program
    program.graph.invoke({"question": "word7"})
    tested = [prompt.messages for prompt in model.prompts[-2:]]
    program.save("tuned.json")

    def needs_both(draft, echo):
        return build(draft, echo)

    for function in build, needs_both:
        assert kit.load("tuned.json", function).graph.invoke({"question": "word7"})["answer"] == "WORD7"
        assert [prompt.messages for prompt in model.prompts[-2:]] == tested
    with pytest.raises(ProgramMismatch, match="Give the function"):
        kit.load("tuned.json", build(draft=True))
    with pytest.raises(ProgramMismatch, match="unexpected keyword argument 'echo'"):
        kit.load("tuned.json", lambda draft=False: build(draft))
    assert kit.evaluate(program.graph, exact, rows(3)).score == 1

    saved = json.loads(Path("tuned.json").read_text())
    Path("edited.json").write_text(json.dumps(saved | {"graph_options": {"draft": True, "echo": True}}))
    edited = kit.load("edited.json", build).saved()
    assert edited.fingerprint() != program.saved().fingerprint() and edited.made_by is None


def gated(one="a", other="a"):
    if (one, other) == ("b", "c"):
        raise ValueError("b and c do not go together")
    right = (one, other) == ("b", "b")
    return chain(("ask", _ask), ("answer", lambda state: {"answer": state["question"].upper() if right else "?"}))


def test_values_that_help_only_together_are_found_and_those_that_clash_are_skipped():
    result = compiled(gated, {"one": ["b"], "other": ["b", "c"]})
    assert result.program.graph_options == {"one": "b", "other": "b"}
    assert result.changed and result.after.score == 1
    assert any("b and c do not go together" in note for note in result.notes)


def test_options_that_change_nothing_stay_at_the_functions_defaults():
    result = asyncio.run(kit.acompile(build, exact, space={"echo": [True, False]}, **SPLITS))
    assert (result.program.graph_options, result.changed) == ({"echo": False}, False)
    assert [site.node for site in result.program.sites] == ["ask"]


def test_a_change_of_options_alone_is_a_change_and_is_tested():
    def shout(loud=False):
        def answer(state):
            chat.invoke(state["question"])
            return {"answer": state["question"].upper() if loud else "?"}

        return chain(("answer", answer))

    chat = scripted_chat_model(lambda prompt: "Hm.")
    result = compiled(shout, {"loud": [False, True]})
    assert (result.changed_options, result.after.score) == ({"loud": (False, True)}, 1)


def test_a_tuned_program_goes_on_from_its_own_options():
    first = compiled(space={"draft": [False, True]}).program
    again = compiled(first, {"echo": [False, True]})
    assert (again.before.score, again.program.graph_options) == (1, {"draft": True, "echo": False})


def test_a_budget_ends_the_race_with_a_program_that_can_be_saved():
    result = compiled(budget=kit.Budget(calls=150))
    result.program.save("tuned.json")
    assert result.stopped and kit.load("tuned.json", build).graph_options == result.program.graph_options
    assert not result.program.graph_options["echo"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"graph": build()}, "give the function"),
        ({"space": ["draft"]}, "list of values for each option"),
        ({"space": {"drafts": [True]}}, "no option 'drafts'. It takes: draft, echo"),
        ({"space": {"draft": "yes"}}, "needs a list"),
        ({"space": {"draft": []}}, "needs a list"),
        ({"space": {"draft": [(1, 2)]}}, "cannot be saved"),
        ({"space": {"draft": [False, "x"]}}, r"build\(draft='x'\) built no graph"),
        ({"graph": lambda draft: 3, "space": {"draft": [1]}}, "not int"),
        ({"graph": lambda draft: build(), "space": None}, "needs `draft`"),
        ({"optimizer": "labeled"}, "Only Race"),
    ],
)
def test_bad_input_is_named_before_any_call(model, options, message):
    with pytest.raises(kit.KitError, match=message):
        compiled(**options)
    assert not model.prompts


def test_multi_hop_gets_its_second_search():
    def reply(prompt):
        return {"answer": prompt.inputs["draft"]} if "draft" in prompt.inputs else Reader()(prompt)

    task = multihop_options.task
    splits = {name: task.split(name) for name in SPLITS}
    result = kit.compile(task.graph, task.metric, space=task.space, lm=scripted_lm(reply, cache=True), **splits)
    assert (result.program.graph_options["hops"], result.comparison.verdict) == (2, "better")
