import dspy

import kit
from kit.evaluation.overview import overview
from kit.testing import scripted_chat_model
from tests.bridge.test_langchain import compiled_agent, traveller, trips
from tests.shapes import chain, mark, rows


def test_an_agents_prompt_is_shown_as_sent_and_its_tuning_as_text():
    result, _ = compiled_agent(scripted_chat_model(traveller), "labeled")
    shown = str(overview(result.program, trips(50, 1)))
    sent, tuning = shown.split("Tuning of model:tools, as text for your source")
    assert "[Example]\n    Sun in Town1" in sent and 'calls book {"city": "Town50"}' in sent
    assert '[Example]\nInput: Sun in Town1\nTool call: weather {"city": "Town1"}' in tuning


def test_a_predictors_tuning_pasted_into_its_source_sends_the_same_prompt(lm):
    predictor = dspy.Predict("question -> answer")
    graph = chain(("n", kit.node(predictor)))
    program = mark(kit.GraphProgram(graph).discover(rows(1)))
    program(question="q")
    exec(overview(program, []).tunings["n:question->answer"], {"dspy": dspy, "predictor": predictor})
    graph.invoke({"question": "q"})
    assert lm.prompts[-1].messages == lm.prompts[-2].messages and lm.prompts[-1].demos
