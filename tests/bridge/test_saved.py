import datetime
import json
from pathlib import Path
from typing import Literal

import dspy
import pytest
from langgraph.types import Command, interrupt
from pydantic import BaseModel

import kit
from kit.testing import scripted_lm
from tests.shapes import chain, exact, mark, rows, two_steps


def graph_of(signature, name="n"):
    predictor = dspy.Predict(signature)
    return chain((name, lambda state: {"answer": str(predictor(question=state["question"]).values()[0])}))


@pytest.fixture
def saved(lm):
    mark(kit.GraphProgram(graph_of("question -> answer")).discover(rows(1))).save("p.json")
    return Path("p.json")


def test_the_file_is_versioned_json_without_credentials(lm):
    key = "sk-proj-" + "a1B2" * 8
    program = kit.GraphProgram(two_steps()).discover(rows(1))
    program.set_lm(dspy.LM("openai/gpt-4o-mini", api_key=key))
    program.predictors()[0].demos = [dspy.Example(question=f"my key is {key}", topic="keys", password="hunter2")]
    program.save("p.json")
    text = Path("p.json").read_text()
    assert json.loads(text)["version"] == 2 and key not in text and "hunter2" not in text


def test_a_compile_leaves_its_record_in_the_file_until_the_program_is_edited(lm):
    result = kit.compile(two_steps(), exact, train=rows(8), test=rows(9, 20), optimizer="labeled", seed=3)
    result.program.save("p.json")
    loaded = kit.load("p.json", two_steps())
    record = loaded.saved().made_by
    assert (record["optimizer"], record["seed"], record["models"]) == ("LabeledFewShot", 3, [lm.model])
    assert (record["test"]["before"], record["test"]["after"]) == (result.before.score, result.after.score)
    assert mark(loaded).saved().made_by is None


def test_instructions_are_saved_a_line_at_a_time(lm):
    program = kit.GraphProgram(graph_of("question -> answer")).discover(rows(1))
    [predictor] = program.predictors()
    predictor.signature = predictor.signature.with_instructions("First.\n\nSecond.")
    program.save("p.json")
    assert json.loads(Path("p.json").read_text())["call_sites"][0]["tuning"] == {
        "instructions": ["First.", "", "Second."]
    }
    assert kit.load("p.json", graph_of("question -> answer")).saved() == program.saved()


def test_a_branch_that_no_row_took_runs_untuned(lm, caplog):
    common, rare = dspy.Predict("question -> answer"), dspy.Predict("question -> topic")
    graph = chain(("n", lambda state: (rare if state["question"] == "rare" else common)(**state).toDict()))
    tuned = mark(kit.GraphProgram(graph).discover(rows(2))).graph
    assert tuned.invoke({"question": "rare"})["topic"] == "rare" and "No row reached n:question->topic" in caplog.text


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:90], "cut off"),
        (lambda text: "[" * 100_000, "cut off"),
        (lambda text: text.replace('"version": 2', '"version": 3'), "version 3.*Upgrade"),
        (lambda text: text.replace('"demos"', '"demons"'), "damaged at call_sites.0.tuning.demons"),
        (lambda text: text.replace('"holder"', '"folder"'), "damaged at call_sites.0"),
        (lambda text: text.replace('"rebuilt": false', '"rebuilt": 7'), "damaged at call_sites.0"),
        (lambda text: text.replace('"demos"', '"settings": {"api_base": "http://elsewhere"}, "demos"'), "api_base"),
        (lambda text: "{}", "not a kit-program file"),
    ],
)
def test_a_bad_file_changes_nothing(saved, damage, message):
    program = kit.load(saved, graph_of("question -> answer"))
    before = program.saved()
    saved.write_text(damage(saved.read_text()))
    with pytest.raises(kit.KitError, match=message):
        program.load(saved)
    assert program.saved() == before


class Place(BaseModel):
    name: str
    since: datetime.date


class Typed(dspy.Signature):
    question: str = dspy.InputField()
    near: list[Place] = dspy.InputField()
    notes: list[str] = dspy.InputField()
    photo: dspy.Image = dspy.InputField()
    place: Place = dspy.OutputField()
    kind: Literal["a", "b"] = dspy.OutputField()
    tags: list[str] = dspy.OutputField()


@pytest.mark.parametrize("adapter", [None, dspy.JSONAdapter()])
def test_typed_demos_send_the_same_bytes_after_loading(adapter):
    place, photo = Place(name="Åre", since=datetime.date(2020, 1, 2)), dspy.Image("data:image/png;base64,AAAA")
    predictor = dspy.ChainOfThought(Typed)
    graph = chain(("n", lambda state: predictor(**state, near=[place], notes=["x", "y"], photo=photo) and {}))
    model = scripted_lm({"place": place.model_dump(mode="json"), "kind": "a", "tags": ["é"]})
    with dspy.context(lm=model, adapter=adapter):
        tuned = dspy.BootstrapFewShot().compile(kit.GraphProgram(graph).discover(rows(1)), trainset=rows(2))
        tuned.save("p.json")
        tuned(question="q"), kit.load("p.json", graph)(question="q")
    assert len(model.prompts[-1].messages) > 4 and model.prompts[-1].messages == model.prompts[-2].messages


def test_a_tuned_graph_pauses_and_resumes_on_the_users_checkpointer(lm):
    def build():
        nodes = ("ask", lambda state: {"topic": interrupt("which?")}), ("n", kit.node(dspy.Predict("topic -> answer")))
        return chain(*nodes, checkpointer=kit.checkpointer("threads.db"))

    mark(kit.GraphProgram(build(), on_interrupt=str).discover(rows(1))).save("p.json")
    thread = {"configurable": {"thread_id": "t"}}
    assert "__interrupt__" in kit.load("p.json", build()).graph.invoke({"question": "q"}, thread)
    assert kit.load("p.json", build()).graph.invoke(Command(resume="cats"), thread)["answer"] == "cats"
    assert "tuned0" in lm.prompts[-1].text


def test_a_loaded_program_can_be_compiled_further(saved):
    loaded = kit.load(saved, graph_of("question -> answer"))
    result = kit.compile(loaded.graph, lambda e, p: True, train=rows(4), test=rows(1, 9), optimizer="labeled")
    [site] = result.program.saved().call_sites
    assert site.tuning.instructions == "tuned0" and len(site.tuning.demos) == 4


def test_choices_made_for_each_call_may_differ_from_the_only_one_seen(lm):
    predictor = dspy.Predict("question -> answer")

    def choose(state):
        signature = predictor.signature.with_updated_fields("answer", type_=Literal[state["question"], "other"])
        return predictor(question=state["question"], signature=signature).toDict()

    program = kit.GraphProgram(chain(choose)).discover(rows(1, 1))
    assert program.graph.invoke({"question": "new"})["answer"] == "new"


def test_masking_does_not_make_a_program_differ_from_its_own_graph(lm):
    signature = dspy.Signature("question -> password", "Never repeat sk-proj-a1B2a1B2a1B2a1B2a1B2.")
    graph = graph_of(signature, name="authorization")
    kit.GraphProgram(graph).discover(rows(1)).save("p.json")
    assert "a1B2" not in Path("p.json").read_text()
    assert kit.load("p.json", graph).graph.invoke({"question": "q"})["answer"] == "q"
    assert "a1B2" in lm.prompts[-1].text
