"""What was tested is what is served."""

import json
import os
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import dspy
import numpy
import pytest
from PIL import Image

import kit
from kit.testing import ModelServer, scripted_lm
from tests.bridge import kinds
from tests.shapes import chain, exact, mark, rows, two_steps

ROOT = Path(__file__).parents[2]


def in_a_new_process(*arguments):
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    return subprocess.run(
        [sys.executable, *arguments], env=environment, capture_output=True, text=True, check=True
    ).stdout


def test_every_kind_of_value_sends_the_same_request_in_memory_and_in_a_new_process():
    tested = {}
    for seed in range(150):
        graph, adapter = kinds.case(seed)
        program = kit.GraphProgram(graph)
        with dspy.context(lm=(model := scripted_lm({"answer": "ok"})), adapter=adapter, warn_on_type_mismatch=False):
            with suppress(kit.KitError):  # DSPy itself cannot format some lists under `str`.
                program.discover(rows(1), workers=1)
            if not model.prompts or has_address(model.prompts[0].text):
                continue
            program = dspy.BootstrapFewShot(max_labeled_demos=0, max_errors=99).compile(program, trainset=rows(1))
        with suppress(TypeError, AttributeError):
            sent = kinds.request(lambda program=program: program(question="new"), adapter)
            tested |= {} if has_address(sent) else {str(seed): sent}
            program.save(f"{seed}.json")
            # The demo is what the call really sent, less the reminder of the format.
            assert words(model.prompts[0].messages[-1]).startswith(words(sent[1])), seed
    assert len(tested) > 100 and all(len(messages) == 4 for messages in tested.values())
    assert json.loads(in_a_new_process("-m", "tests.bridge.kinds", *tested)) == tested


def has_address(sent):
    """DSPy 3.4 sends some objects as their address, which makes no demo and differs in each process."""
    return " object at 0x" in str(sent)


def words(message):
    content = message["content"]
    parts = [content] if isinstance(content, str) else [part.get("text") or json.dumps(part) for part in content]
    return "".join(parts).strip()


def test_ordinary_text_that_looks_like_a_secret_is_kept(monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", "password")
    texts = {"I forgot it": "password_reset", "UPDATE users SET password=:new_hash": "sql"}
    train = [dspy.Example(question=text, answer=label).with_inputs("question") for text, label in texts.items()]
    graph = chain(("n", kit.node(dspy.Predict("question -> answer"))))
    with dspy.context(lm=(model := scripted_lm({"answer": "?"}))):
        dspy.LabeledFewShot().compile(kit.GraphProgram(graph).discover(train), trainset=train).save("p.json")
        kit.load("p.json", graph).graph.invoke({"question": "q"})
    assert {demo["question"]: demo["answer"] for demo in model.prompts[-1].demos} == texts


@pytest.mark.parametrize("optimizer", ["race", "labeled", "bootstrap"])
def test_personal_data_is_replaced_before_the_search_and_never_sent_with_another_row(optimizer):
    def extractor(prompt):
        return {"answer": prompt.inputs["question"].split()[2] if prompt.demos else "?"}

    def row(n):
        address = f"person{n}@mail.org"
        return dspy.Example(question=f"Write to {address} about 4012 8888 8888 1881", answer=address).with_inputs(
            "question"
        )

    splits = {"train": [row(n) for n in range(20)], "test": [row(n) for n in range(20, 30)]}
    graph = chain(("n", kit.node(dspy.Predict("question -> answer"))))
    with dspy.context(lm=(model := scripted_lm(extractor))):
        result = kit.compile(graph, exact, **splits, optimizer=optimizer)
        result.program.save("p.json")
        assert result.after.score == kit.evaluate(kit.load("p.json", graph), exact, splits["test"]).score == 1
        demos = [demo for prompt in model.prompts for demo in prompt.demos]
        assert demos and all(demo["answer"] in demo["question"] for demo in demos)
        assert not [part for part in ("mail.org", "4012 8888") if part in str(demos) + Path("p.json").read_text()]
        assert "keep_personal_data" in str(result)
        kept = kit.compile(graph, exact, **splits, optimizer=optimizer, keep_personal_data=True)
        kept.program.save("p.json")
        kit.load("p.json", graph).graph.invoke({"question": "Write to me"})
    assert "mail.org" in model.prompts[-1].demos[0]["answer"] and "keep_personal_data" not in str(kept)


@dataclass
class Letter:
    body: str
    drawer: int


def picture(shade):
    return Image.new("RGB", (2, 2), shade)


def picture_file(shade):
    picture(shade).save(path := f"{shade}.png")
    return path


@pytest.mark.parametrize(
    ("cell", "prepare", "kind"),
    [
        (picture, dspy.Image, dspy.Image),
        (picture_file, dspy.Image.from_path, dspy.Image),
        (lambda n: Letter(f"Dear {n}", n), lambda letter: letter.body, str),
        (lambda n: numpy.full((2, 2), n, numpy.uint8), lambda pixels: dspy.Image(Image.fromarray(pixels)), dspy.Image),
    ],
)
def test_a_labelled_demo_shows_a_column_as_the_node_passes_it_on(cell, prepare, kind):
    predictor = dspy.Predict(dspy.Signature({"question": (kind, dspy.InputField()), "answer": dspy.OutputField()}))
    graph = chain(("n", lambda state: predictor(question=prepare(state["question"])).toDict()), state=dict)
    train = [dspy.Example(question=cell(n), answer="ok").with_inputs("question") for n in range(2)]
    with dspy.context(lm=(model := scripted_lm({"answer": "ok"}))):
        program = kit.GraphProgram(graph).discover(train, workers=1)
        dspy.LabeledFewShot().compile(program, trainset=train, sample=False).save("p.json")
        kit.load("p.json", graph).graph.invoke({"question": cell(9)})
    really_sent, shown = [prompt.messages[-1] for prompt in model.prompts[:2]], model.prompts[-1].messages[1:-1:2]
    # What the node does to an array cannot be guessed, so those rows make no demos.
    assert len(shown) == (0 if isinstance(cell(0), numpy.ndarray) else 2)
    assert all(words(sent).startswith(words(demo)) for sent, demo in zip(really_sent, shown, strict=False))


def test_a_model_set_on_a_predictor_is_kept_and_no_file_names_its_address_or_key(lm):
    with ModelServer({"topic": "t", "answer": "from the server"}, key="k" * 20) as server:
        small = kit.lm("small", base_url=server.url, api_key="k" * 20, cache=False, temperature=0.3)
        program = kit.GraphProgram(two_steps()).discover(rows(1))
        program.predictors()[1].lm, program.predictors()[1].config = small, {"max_tokens": 77}
        program.save("p.json")
        assert not [part for part in ("k" * 20, "127.0.0.1") if part in Path("p.json").read_text()]
        with pytest.raises(kit.KitError, match=r"model openai/small.*models=\["):
            kit.load("p.json", two_steps())
        loaded = kit.load("p.json", two_steps(), models=[small.copy(temperature=0.9)])
        for graph in (program.graph, loaded.graph, kit.GraphProgram(loaded.graph).graph):
            assert graph.invoke({"question": "q"})["answer"] == "from the server"
        assert len(server.requests) == 3 and server.requests[0] == server.requests[1] == server.requests[2]


def test_a_providers_model_is_rebuilt_from_its_name_and_counts_in_the_fingerprint(lm):
    program = kit.GraphProgram(two_steps()).discover(rows(1))
    before = program.saved().fingerprint()
    program.set_lm(dspy.LM("openai/gpt-4o-mini", temperature=0.2))
    program.save("p.json")
    model = kit.load("p.json", two_steps()).predictors()[0].lm
    assert (model.model, model.kwargs["temperature"]) == ("openai/gpt-4o-mini", 0.2)
    assert program.saved().fingerprint() != before


def test_what_cannot_be_saved_is_refused(lm):
    program = kit.GraphProgram(two_steps()).discover(rows(1))
    embedder = dspy.Embedder(lambda texts: numpy.ones((len(texts), 2)))
    nearest = dspy.KNNFewShot(1, rows(3), embedder).compile(program)
    for serve in (lambda: nearest.save("p.json"), lambda: nearest.graph, lambda: nearest.deepcopy().graph):
        with pytest.raises(kit.KitError, match="KNNFewShot"):
            serve()
    program.predictors()[0].config = {"api_base": "http://127.0.0.1:1"}
    with pytest.raises(kit.KitError, match="api_base"):
        program.save("p.json")
    assert not Path("p.json").exists()


def test_the_config_and_context_of_a_program_are_its_graphs_defaults(lm):
    predictor = dspy.Predict("question -> answer")

    def ask(state, config, runtime):
        return {"answer": predictor(question=config["configurable"]["tone"] + runtime.context["user"]).answer}

    options = {"config": {"configurable": {"tone": "formal"}}, "context": {"user": " to Ann"}}
    mark(kit.GraphProgram(chain(ask), **options).discover(rows(1))).save("p.json")
    program = kit.load("p.json", chain(ask), **options)
    assert program.graph.invoke({"question": "q"})["answer"] == program(question="q").answer == "formal to Ann"
    given = program.graph.invoke({"question": "q"}, {"configurable": {"tone": "warm"}}, context={"user": " to Bo"})
    assert given["answer"] == "warm to Bo"


def test_serving_imports_little_of_the_kit_and_no_other_library(lm):
    mark(kit.GraphProgram(two_steps()).discover(rows(1))).save("p.json")
    modules = in_a_new_process(str(ROOT / "tests/bridge/serve.py"), "p.json").split()
    assert len([name for name in modules if name.split(".")[0] == "kit"]) <= 25
    assert not {"mlflow", "scipy", "langchain", "xllamacpp", "phonenumbers"} & set(modules)
