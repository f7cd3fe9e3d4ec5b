"""Tuning graphs that call LangChain's chat models."""

import asyncio
import json
import re
from pathlib import Path

import dspy
import pytest
from langchain.agents import create_agent
from langchain_core.exceptions import ContextOverflowError
from langchain_core.messages import AIMessage, HumanMessage
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver

import kit
from kit.private.langgraph.graphs import needs_event_loop
from kit.testing import scripted_chat_model, scripted_lm
from tests.bridge import chat_shapes
from tests.bridge.chat_shapes import RULE, SHAPES, TIES, one_node
from tests.providers import PROVIDERS, Providers
from tests.shapes import chain, exact, rows

METRIC = kit.graders.exact_match("answer")


def learner(prompt):
    """A simulated model. It repeats the last word, and shouts it for every third or once it has been shown how."""
    word = re.findall(r"word\d+", prompt.text)[-1]
    shown = re.search(r"WORD\d|SHOUT", json.dumps(prompt.messages))
    answer = word.upper() if shown or int(word[4:]) % 3 == 0 else word
    return {"tool_calls": [{"name": "Answer", "args": {"answer": answer}}]} if "Answer" in prompt.tools else answer


def invoke(graph, question):
    state = {"question": question}
    return asyncio.run(graph.ainvoke(state)) if needs_event_loop(graph) else graph.invoke(state)


@pytest.mark.parametrize("optimizer", ["labeled", "bootstrap"])
@pytest.mark.parametrize("shape", SHAPES)
def test_each_way_of_calling_is_tuned_and_served_as_tested(shape, optimizer):
    model = scripted_chat_model(learner)
    metric = exact if optimizer == "bootstrap" else lambda example, prediction: exact(example, prediction)
    result = kit.compile(shape(model), metric, train=rows(4), test=rows(1, 10), optimizer=optimizer, workers=1)
    assert (result.before.score, result.after.score, len(result.predictors)) == (0, 1, 1), result
    tested = model.prompts[-1].messages
    result.program.save("p.json")
    loaded = kit.load("p.json", shape(model))
    assert invoke(loaded.graph, "word10")["answer"] == "WORD10" and model.prompts[-1].messages == tested
    assert asyncio.run(loaded.graph.ainvoke({"question": "word10"}))["answer"] == "WORD10"
    assert invoke(shape(model), "word10")["answer"] == "word10"
    # The author's text is there once, and no demo repeats it or today's date.
    demos = loaded.saved().call_sites[0].tuning.demos
    assert all(re.fullmatch(r"(Human: )?(Question: |The question: )?word\d", demo["request"]) for demo in demos), demos
    assert json.dumps(tested).count(RULE) == (shape is not chat_shapes.the_question_alone)
    assert [message["role"] for message in tested[1:]].count("system") == 0


def guided(graph):
    program = kit.GraphProgram(graph).discover(rows(2))
    for index, predictor in enumerate(program.predictors()):
        predictor.signature = predictor.signature.with_instructions(f"{predictor.signature.instructions}\nguide{index}")
    program.save("p.json")
    return program


@pytest.mark.parametrize("shape", TIES)
def test_calls_of_one_node_that_ask_for_the_same_stay_apart(shape):
    model = scripted_chat_model("ok")
    program = guided(shape(model))
    tuned = kit.load("p.json", shape(model)).graph
    guides = []
    for run in (
        lambda: program(question="q"),
        lambda: invoke(tuned, "q"),
        lambda: asyncio.run(tuned.ainvoke({"question": "q"})),
    ):
        model.prompts.clear()
        run()
        texts = [prompt.text for prompt in model.prompts]
        guides.append({re.findall("FIRST|SECOND", text)[0]: re.findall(r"guide\d", text) for text in texts})
    assert guides[0] == guides[1] == guides[2]
    assert len(guides[0]["FIRST"]) == len(guides[0]["SECOND"]) == 1 and guides[0]["FIRST"] != guides[0]["SECOND"]


def test_a_new_date_or_an_edited_sentence_keeps_the_tuning_and_is_sent_as_edited(monkeypatch, caplog):
    model = scripted_chat_model(learner)
    kit.compile(chat_shapes.an_agent(model), METRIC, train=rows(4), optimizer="labeled").program.save("p.json")
    for edited in (f"{RULE}\nToday is 1 May 1999.", RULE.replace("nothing else", "no more"), "Be a parrot."):
        monkeypatch.setattr(chat_shapes, "system", lambda edited=edited: edited)
        program = kit.load("p.json", chat_shapes.an_agent(model))
        assert invoke(program.graph, "word1")["answer"] == "WORD1" == program(question="word1").answer
        assert model.prompts[-1].instructions.startswith(edited)
    assert not caplog.text


def test_a_call_that_no_row_reached_does_not_get_its_neighbours_tuning():
    def answer(question):
        if question == "rare":
            return model.invoke("Apologise to the customer.").text
        return model.invoke(f"{RULE}\n{question}").text

    model = scripted_chat_model("ok")
    tuned = guided(one_node(answer)).graph
    assert [invoke(tuned, question) and "guide0" in model.prompts[-1].text for question in ("q", "rare")] == [
        True,
        False,
    ]


@pytest.mark.parametrize("optimizer", ["race", "random-search", "mipro", "gepa", "simba"])
def test_every_optimizer_tunes_a_graph_that_mixes_both_libraries(optimizer):
    def reflect(prompt):
        return (
            dict.fromkeys(prompt.output_fields, "SHOUT") | {"module_advice": {}}
            if prompt.output_fields
            else "```\nSHOUT\n```"
        )

    model, topic = scripted_chat_model(learner), dspy.Predict("question -> topic")
    graph = chain(
        ("pick", kit.node(topic)), ("say", lambda state: {"answer": model.invoke(f"{RULE}\n{state['topic']}").text})
    )
    writer = {"reflection_lm": scripted_lm(reflect)} if optimizer in ("mipro", "gepa", "simba") else {}
    with dspy.context(lm=scripted_lm(lambda prompt: {"topic": prompt.inputs["question"]})):
        splits = {"train": rows(7), "val": rows(3, 10), "test": rows(3, 20)}
        result = kit.compile(graph, exact, **splits, optimizer=optimizer, workers=2, **writer)
        assert [line.name for line in result.predictors] == ["pick:question->topic", "say:reply"]
        if optimizer == "simba":  # It learns from samples that differ, and this model gives none.
            assert result.after.score >= result.before.score
        else:
            assert result.after.score == 1 and RULE in model.prompts[-1].text


@tool
def weather(city: str) -> str:
    """Look up the weather in a city."""
    return f"Sunny in {city}."


@tool
def book(city: str, nights: int = 1) -> str:
    """Book a hotel."""
    return "Booked."


def traveller(prompt):
    """A simulated model that knows which tool is for what only from examples."""
    asked = prompt.messages[-1]
    if asked["role"] == "tool":
        return "There you are."
    verb, city = re.findall(r"(\w+) in (\w+)", asked["content"])[-1]
    name = "book" if verb == "Stay" and prompt.text.count("Stay in") > 1 else "weather"
    return {"tool_calls": [{"name": name, "args": {"city": city}}]}


def trips(start, count):
    verbs = [("Stay", "book"), ("Sun", "weather")]
    cells = [
        (f"{verbs[n % 2][0]} in Town{n}", verbs[n % 2][1], {"city": f"Town{n}"}) for n in range(start, start + count)
    ]
    return kit.examples([dict(zip(("text", "tool", "args"), row, strict=True)) for row in cells], inputs="text")


def compiled_agent(model, optimizer="race", **options):
    agent = create_agent(model, [weather, book], system_prompt="Help travellers.", **options)
    metric, tools = (
        kit.graders.tool_calls("tool", args="args"),
        {"real_tools": ["weather"], "stand_ins": {"book": "Ok."}},
    )
    return kit.compile(agent, metric, train=trips(0, 12), test=trips(20, 20), optimizer=optimizer, **tools), agent


def test_an_agent_learns_its_tool_calls_from_labels():
    result, _ = compiled_agent(model := scripted_chat_model(traveller))
    assert (result.before.score, result.after.score, result.comparison.verdict) == (0.5, 1, "better")
    calls = [call["function"] for message in model.prompts[-1].messages for call in message.get("tool_calls", ())]
    assert {call["name"] for call in calls} == {"book", "weather"}


def test_few_rows_are_bootstrapped_where_labels_give_an_agents_only_reply():
    tools = [each.model_copy(update={"return_direct": True}) for each in (weather, book)]
    model = scripted_chat_model({"tool_calls": [{"name": "weather", "args": {"city": "Nowhere"}}]})
    race = kit.Race(metric := kit.graders.tool_calls("tool", args="args"))
    rows = {"train": trips(0, 38), "val": trips(40, 30)}
    result = kit.compile(create_agent(model, tools), metric, optimizer=race, allow_effects=True, **rows)
    assert any(note.startswith("None of the 12 training runs passed") for note in result.notes)


def test_a_worked_demo_shows_an_agents_whole_turn():
    result, _ = compiled_agent(scripted_chat_model(traveller), "bootstrap")
    demo = result.program.saved().call_sites[0].tuning.demos[0]
    call = {"name": "book", "args": {"city": "Town0"}, "result": "Ok."}
    assert demo == {"request": "Stay in Town0", "steps": [{"tool_calls": [call]}], "reply": "There you are."}


def test_demos_reach_no_state_checkpoint_or_stream_and_are_marked_off_from_the_conversation():
    saver = InMemorySaver()
    result, _ = compiled_agent(model := scripted_chat_model(traveller), "labeled", checkpointer=saver)
    tuned, thread = result.program.graph, {"configurable": {"thread_id": "t"}}
    modes = ["values", "updates", "messages", "checkpoints"]
    streamed = [
        list(tuned.stream({"messages": [f"Sun in {city}"]}, thread, stream_mode=modes)) for city in ("Oslo", "Bergen")
    ]
    assert "Town" not in str(streamed) + str(list(saver.list(None))) and "Oslo" in str(streamed)
    system, *turns = model.prompts[-1].messages
    asked = [turn["content"] for turn in turns if turn["role"] == "user"]
    assert asked[-2:] == ["Sun in Oslo", "Sun in Bergen"] and all(text.startswith("[Example]\n") for text in asked[:-2])
    assert system["content"].startswith("Help travellers.\n\n") and "other conversations" in system["content"]


def test_what_never_changes_comes_first():
    for shape in (chat_shapes.a_varying_system_message, chat_shapes.f_string_of_several_lines, chat_shapes.a_template):
        model = scripted_chat_model(learner)
        tuned = kit.compile(shape(model), METRIC, train=rows(4), optimizer="labeled").program.graph
        invoke(tuned, "word77")
        sent = model.prompts[-1].text
        assert sent.rindex("WORD") < sent.index("word77")


def test_notes_and_demos_go_only_with_the_tools_that_are_offered():
    result, _ = compiled_agent(model := scripted_chat_model(traveller), "labeled")
    [predictor] = result.program.predictors()
    text = predictor.signature.instructions
    assert text == "Help travellers.\n\nTools:\nbook: Book a hotel.\nweather: Look up the weather in a city."
    predictor.signature = predictor.signature.with_instructions(
        text.replace("hotel.", "hotel. For stays.") + "\nBe brief."
    )
    result.program.save("p.json")
    tuning = json.loads(Path("p.json").read_text())["call_sites"][0]["tuning"]
    assert (tuning["instructions"], tuning["tool_notes"]) == ("Be brief.", {"book": "For stays."})
    for tools in ([weather, book], [weather]):
        kit.load("p.json", create_agent(model, tools, system_prompt="Help travellers.")).graph.invoke(
            {"messages": ["Sun in Oslo"]}
        )
        sent = json.dumps(model.prompts[-1].messages)
        assert "Be brief." in sent and ("For stays." in sent) == ("Stay in" in sent) == (book in tools)


def test_a_conversation_and_its_picture_become_one_request():
    picture = {"type": "image", "base64": "AAAA", "mime_type": "image/png"}
    model = scripted_chat_model("ok")

    def conversation(n):
        turns = [
            HumanMessage(f"Hello {n}"),
            AIMessage(f"Hi {n}"),
            HumanMessage([{"type": "text", "text": "And this?"}, picture]),
        ]
        return dspy.Example(messages=turns).with_inputs("messages")

    program = kit.GraphProgram(create_agent(model, system_prompt=RULE)).discover([conversation(1), conversation(2)])
    [demo] = dspy.BootstrapFewShot().compile(program, trainset=[conversation(3)]).saved().call_sites[0].tuning.demos
    assert demo["request"] == [{"type": "text", "text": "User: Hello 3\nAssistant: Hi 3\nUser: And this?"}, picture]


def test_a_prompt_with_retrieved_text_gets_demos_from_runs_and_none_from_labels():
    model = scripted_chat_model(learner)
    graph = one_node(lambda q: model.invoke(f"{RULE}\nFound: page {hash(q)}\n{q}").text)
    assert not kit.compile(graph, exact, train=rows(6), optimizer="labeled").changed
    demo = kit.compile(graph, exact, train=rows(6), optimizer="bootstrap").program.saved().call_sites[0].tuning.demos[0]
    assert demo == {"request": f"Found: page {hash('word0')}\nword0", "reply": "WORD0"}


@pytest.mark.parametrize("shape", [chat_shapes.a_template, chat_shapes.streamed, chat_shapes.streamed_async])
def test_a_prompt_that_its_demos_make_too_long_is_sent_without_them(shape):
    def short_window(prompt):
        if "word99" in prompt.text and len(prompt.messages) > 2:
            raise ContextOverflowError("Too long.")
        return learner(prompt)

    tuned = kit.compile(
        shape(scripted_chat_model(short_window)), METRIC, train=rows(4), optimizer="labeled"
    ).program.graph
    assert [invoke(tuned, word)["answer"] for word in ("word98", "word991")] == ["WORD98", "word991"]


@pytest.mark.parametrize("shape", [chat_shapes.a_template, chat_shapes.streamed, chat_shapes.structured])
def test_a_model_set_on_a_chat_call_site_answers_there_after_loading(shape):
    own, other = scripted_chat_model(learner), scripted_lm(lambda prompt: learner(prompt), name="other")
    program = kit.GraphProgram(shape(own)).discover(rows(2))
    program.set_lm(other)
    program.save("p.json")
    own.prompts.clear()
    assert invoke(kit.load("p.json", shape(own), models=[other]).graph, "word1")["answer"] == "word1"
    assert len(other.prompts) == 1 and not own.prompts


def test_a_model_inside_another_is_tuned_once():
    inner = scripted_chat_model(learner)
    outer = scripted_chat_model(lambda prompt: inner.invoke(prompt.messages).text)
    tuned = kit.compile(chat_shapes.a_template(outer), METRIC, train=rows(4), optimizer="labeled").program
    assert len(tuned.sites) == 1 and invoke(tuned.graph, "word1")["answer"] == "WORD1"
    assert inner.prompts[-1].messages == outer.prompts[-1].messages


def turns_of(request):
    """Each turn's role, with the ids or names of the tool calls that it makes and of those that it answers."""
    for turn in request.body.get("messages") or request.body["contents"]:
        parts = turn.get("content") or turn.get("parts") or []
        parts = [part for part in parts if isinstance(part, dict)]
        calls = [call.get("id") for call in turn.get("tool_calls") or ()]
        calls += [
            (p.get("toolUse") or p.get("functionCall") or p)
            for p in parts
            if {"toolUse", "functionCall"} & p.keys() or p.get("type") == "tool_use"
        ]
        results = [p for p in parts if {"toolResult", "functionResponse", "tool_use_id"} & p.keys()]
        assert calls or turn.get("content") or turn.get("parts"), "Providers refuse an empty turn."
        yield turn["role"].replace("model", "assistant"), len(calls), len(results) + (turn["role"] == "tool")


def assert_valid(request):
    turns = list(turns_of(request))
    turns = turns[turns[0][0] == "system" :]
    assert turns[0][0] == "user" and turns[-1][0] != "assistant" and all(role != "system" for role, _, _ in turns)
    for (role, calls, results), (next_role, _, next_results) in zip(turns, turns[1:], strict=False):  # noqa: RUF007
        assert calls == next_results and (role == "assistant") != (next_role == "assistant")
        assert not results or next_role == "assistant"


@pytest.mark.parametrize("optimizer", ["labeled", "bootstrap"])
@pytest.mark.parametrize("provider", PROVIDERS)
def test_an_agents_tuned_requests_are_valid_for_each_provider(provider, optimizer):
    compiled_agent(scripted_chat_model(traveller), optimizer)[0].program.save("p.json")
    with Providers(traveller) as server:
        agent = create_agent(server.chat(provider), [weather, book], system_prompt="Help travellers.")
        state = kit.load("p.json", agent).graph.invoke({"messages": ["Sun in Oslo"]})
    assert state["messages"][2].text == "Sunny in Oslo." and len(server.requests) == 2
    for request in server.requests:
        assert_valid(request)
        assert "Town" in json.dumps(request.body)


METHODS = [
    (p, m) for p in PROVIDERS for m in ("function_calling", "json_schema") if (p, m) != ("bedrock", "json_schema")
]


@pytest.mark.parametrize(("provider", "method"), [*METHODS, ("openai", "json_mode"), ("ollama", "json_mode")])
def test_each_method_of_structured_output_is_tuned_from_labels(provider, method):
    def reply(prompt):
        answer = learner(prompt)
        return answer if isinstance(answer, dict) else json.dumps({"answer": answer})

    with Providers(reply) as server:
        asker = chat_shapes.template() | server.chat(provider).with_structured_output(chat_shapes.Answer, method=method)
        graph = one_node(lambda question: asker.invoke({"question": question}).answer)
        result = kit.compile(graph, METRIC, train=rows(3), test=rows(1, 10), optimizer="labeled", workers=1)
    assert [line.name for line in result.predictors] == ["n:Answer"] and not result.after.errors
    assert_valid(server.requests[-1])
    assert all(f"WORD{n}" in json.dumps(server.requests[-1].body) for n in range(3))
