import asyncio
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import dspy
import mlflow
import pytest
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, StateGraph
from langgraph.types import Command, Send, interrupt
from mlflow.tracing.attachments import Attachment

import kit
from kit import context, tracking
from kit.models.meter import meter
from kit.testing import scripted_chat_model, scripted_lm
from kit.tracking import masking
from tests.tracking.shapes import State, line, shape, span

QUESTION = {"question": "Who?"}
CALL = "Predict.forward(ScriptedLM.__call__)"


def predictor(**options):
    predict = dspy.Predict("question -> answer")
    predict.lm = scripted_lm({"answer": "Ada"}, name="model", **options)
    return predict


def route(state):
    return [Send("ask", state), Send("ask", state), "sub"]


def fan_out(ask):
    builder = StateGraph(State).add_node("ask", ask).add_node("sub", line(inner=ask))
    builder.add_conditional_edges(START, route, ["ask", "sub"])
    return builder.compile()


async def drain(stream):
    return [chunk async for chunk in stream]


WAYS = {
    "invoke": lambda graph: graph.invoke(QUESTION),
    "stream": lambda graph: list(graph.stream(QUESTION, subgraphs=True)),
    "ainvoke": lambda graph: asyncio.run(graph.ainvoke(QUESTION)),
    "astream": lambda graph: asyncio.run(drain(graph.astream(QUESTION))),
    "astream_events": lambda graph: asyncio.run(drain(graph.astream_events(QUESTION, version="v2"))),
}


@pytest.mark.parametrize(
    ("way", "async_nodes"), [*((way, False) for way in WAYS), ("ainvoke", True), ("astream", True)]
)
def test_a_run_is_one_rightly_nested_trace(traces, way, async_nodes):
    predict = predictor()

    def ask(state):
        with mlflow.start_span("mine"):
            return {"notes": [predict(question=state["question"]).answer]}

    async def ask_async(state):
        with mlflow.start_span("mine"):
            return {"notes": [(await predict.acall(question=state["question"])).answer]}

    graph = fan_out(ask_async if async_nodes else ask)
    WAYS[way](graph)
    WAYS[way](graph)
    work = f"mine({CALL})"
    expected = f"LangGraph(__start__(route) ask({work}) ask({work}) sub(LangGraph(inner({work}))))"
    assert [shape(trace) for trace in traces()] == [expected] * 2


@pytest.mark.parametrize("way", ["invoke", "ainvoke"])
def test_a_model_call_in_a_router_stays_in_the_trace(traces, way):
    predict = predictor()

    def choose(state):
        return predict(question="Which?").answer

    builder = StateGraph(State).add_node("Ada", lambda state: {}).add_node("end", lambda state: {})
    builder.add_conditional_edges(START, choose, ["Ada"]).add_conditional_edges("Ada", choose, {"Ada": "end"})
    WAYS[way](builder.compile())
    assert [shape(trace) for trace in traces()] == [f"LangGraph(Ada(choose({CALL})) __start__(choose({CALL})) end)"]


def test_interleaved_streams_stay_apart(traces):
    graph = line(a=lambda state: {}, b=lambda state: {})
    for _ in zip(graph.stream({"question": "1"}), graph.stream({"question": "2"}), strict=True):
        with mlflow.start_span("between"):
            pass
    assert sorted(shape(trace) for trace in traces()) == ["LangGraph(a b)"] * 2 + ["between"] * 2


def test_a_stream_that_is_left_early_is_no_error(traces):
    for _ in line(a=lambda state: {}, b=lambda state: {}).stream(QUESTION):
        break
    [trace] = traces()
    assert (shape(trace), trace.info.state) == ("LangGraph(a)", "OK")


def test_batches_of_both_libraries_nest_under_their_node(traces):
    predict = predictor()
    chain = RunnableLambda(str, name="first") | RunnableLambda(str, name="second")

    def many(state):
        predict.batch([dspy.Example(question=text).with_inputs("question") for text in "ab"], disable_progress_bar=True)
        chain.batch([1, 2])

    line(many=many).invoke(QUESTION)
    [trace] = traces()
    inside = [CALL] * 2 + ["RunnableSequence(first second)"] * 2
    assert shape(trace) == f"LangGraph(many({' '.join(inside)}))"


def test_the_thread_is_the_session_and_a_pause_is_no_error(traces):
    graph = line(InMemorySaver(), ask=lambda state: {"answer": interrupt("Sure?")})
    config = {"configurable": {"thread_id": 7}}
    graph.invoke(QUESTION, config)
    graph.invoke(Command(resume="yes"), config)
    paused, resumed = traces(filter_string="metadata.`mlflow.trace.session` = '7'")
    assert {each.status.status_code for trace in (paused, resumed) for each in trace.data.spans} == {"OK"}
    assert span(paused, "ask").outputs["__interrupt__"][0]["value"] == "Sure?"
    assert (paused.info.tags["kit.paused"], resumed.info.tags.get("kit.paused")) == ("true", None)


def test_a_crash_is_an_error_with_its_traceback(traces):
    with pytest.raises(ZeroDivisionError):
        line(divide=lambda state: 1 / 0).invoke(QUESTION)
    [trace] = traces()
    assert trace.info.state == "ERROR"
    assert "1 / 0" in span(trace, "divide").events[0].attributes["exception.stacktrace"]


@pytest.mark.parametrize("way", ["invoke", "ainvoke"])
def test_prompts_replies_tokens_and_cost_agree_with_the_meter(traces, way):
    predict, chat = predictor(price=(1, 2)), scripted_chat_model("Grace", price=(1, 2))

    @tool
    def lookup(name: str) -> str:
        """Find a person."""
        return name.upper()

    graph = line(
        one=lambda state: {"answer": predict(question=state["question"]).answer},
        two=lambda state: {"answer": lookup.invoke({"name": chat.invoke("Who else?").text})},
    )
    with meter(keep_calls=True) as measured:
        WAYS[way](graph)
    [trace] = traces()
    first, second = trace.search_spans(span_type="CHAT_MODEL")
    assert first.inputs["messages"] == predict.lm.prompts[0].messages
    assert "Ada" in str(first.outputs)
    assert [(each["role"], each["content"]) for each in second.inputs["messages"]] == [("user", "Who else?")]
    assert second.outputs["choices"][0]["message"]["content"] == "Grace"
    assert [each.llm_cost["total_cost"] for each in (first, second)] == [call.dollars for call in measured.calls]
    assert trace.info.token_usage["total_tokens"] == measured.usage.tokens > 0
    assert trace.info.cost["total_cost"] == pytest.approx(measured.usage.dollars)
    assert (span(trace, "lookup").inputs, span(trace, "lookup").outputs) == ({"name": "Grace"}, "GRACE")


def test_streamed_chat_calls_have_their_own_tokens(traces):
    chat = scripted_chat_model("One two three")

    async def both(state):
        await asyncio.gather(drain(chat.astream("Short?")), drain(chat.astream("A much longer question? " * 9)))
        list(chat.stream("A middling question?"))

    with meter(keep_calls=True) as measured:
        asyncio.run(line(both=both).ainvoke(QUESTION))
    spans = traces()[0].search_spans(span_type="CHAT_MODEL")
    recorded = {each.inputs["messages"][0]["content"]: each.attributes["mlflow.chat.tokenUsage"] for each in spans}
    counted = {call.messages[0]["content"]: call.input_tokens for call in measured.calls}
    assert {question: usage["input_tokens"] for question, usage in recorded.items()} == counted
    assert len(counted) == 3


def test_a_replayed_call_is_shown_but_not_billed(traces):
    predict = predictor(cache=True)
    predict(**QUESTION)
    predict(**QUESTION)
    billed, replayed = traces()
    assert not replayed.info.token_usage
    assert (
        span(replayed, "ScriptedLM.__call__").attributes["kit.replayed"]["total_tokens"]
        == billed.info.token_usage["total_tokens"]
    )


def test_mlflows_own_api_works_around_and_inside_a_graph(traces):
    def note(state):
        mlflow.get_current_active_span().set_attribute("mood", "fine")
        mlflow.update_current_trace(tags={"customer": "acme"})
        mlflow.log_feedback(trace_id=mlflow.get_active_trace_id(), name="inside", value=True)

    graph = line(note=note)
    mlflow.trace(graph.invoke, name="request")(QUESTION)
    with mlflow.tracing.context(tags={"release": "2"}):
        graph.invoke(QUESTION)
    if mlflow.__version__.startswith("3.17."):  # Later ones wait for a trace that is not yet stored.
        tracking.flush()
    mlflow.log_feedback(trace_id=mlflow.get_last_active_trace_id(), name="after", value=1)
    wrapped, bare = traces(filter_string="tags.customer = 'acme'")
    assert (shape(wrapped), shape(bare)) == ("request(LangGraph(note))", "LangGraph(note)")
    assert span(bare, "note").attributes["mood"] == "fine"
    assert span(bare, "note").inputs["question"] == "Who?"
    assert bare.info.tags["release"] == "2"
    assert {each.name for each in bare.info.assessments} == {"inside", "after"}


def test_users_span_processors_see_every_span(traces):
    with mlflow.tracing.configure(span_processors=[lambda each: each.set_inputs("hidden")]):
        line(a=lambda state: {}).invoke(QUESTION)
    [trace] = traces()
    assert [each.inputs for each in trace.data.spans] == ["hidden"] * 2
    assert "Who?" not in trace.info.request_preview


def test_mlflows_switches_and_untraced_silence_only_what_they_should(traces, monkeypatch):
    graph = line(a=mlflow.trace(lambda state: {}, name="mine"))
    with tracking.untraced(), ThreadPoolExecutor() as pool:
        graph.invoke({"question": "silent"})
        pool.submit(graph.invoke, {"question": "heard"}).result()
    mlflow.tracing.disable()
    graph.invoke({"question": "disabled"})
    monkeypatch.setenv("MLFLOW_TRACE_SAMPLING_RATIO", "0")
    mlflow.tracing.enable()
    graph.invoke({"question": "not sampled"})
    assert [trace.data.spans[0].inputs for trace in traces()] == [{"question": "heard"}]


def test_an_optimizer_does_not_stop_tracing_in_other_threads(traces):
    def metric(example, prediction, trace=None):
        other = threading.Thread(target=line(served=lambda state: {}).invoke, args=[QUESTION])
        other.start()
        other.join()
        return True

    rows = [dspy.Example(question="Who?").with_inputs("question")]
    with dspy.context(lm=scripted_lm({"answer": "Ada"})):
        dspy.BootstrapFewShot(metric).compile(dspy.Predict("question -> answer"), trainset=rows)
    assert "LangGraph(served)" in [shape(trace) for trace in traces()]


def test_a_span_that_outlives_its_root_is_added_when_it_ends(traces):
    with tracking.row_trace("row", {}) as row:
        straggler = mlflow.start_span_no_context("late", parent_span=mlflow.get_current_active_span())
        row.finish({}, {"score": 1})
    assert span(traces()[0], "late").status.status_code == "UNSET"
    mlflow.log_feedback(trace_id=row.id, name="review", value="good")
    straggler.end(outputs="done")
    [trace] = traces()
    assert span(trace, "late").outputs == "done"
    assert sorted(each.name for each in trace.info.assessments) == ["review", "score"]


def test_odd_values_never_cost_a_trace(traces):
    cycle = []
    cycle.append(cycle)
    generator = (number for number in range(3))
    for value in (cycle, {(1, 2): 3}, "cut \ud83d", "nul \0", float("nan"), b"\xff", generator, dspy.Example(a={1})):
        line(a=lambda state: {}).invoke({"question": value})
    assert [shape(trace) for trace in traces()] == ["LangGraph"] + ["LangGraph(a)"] * 7
    assert list(generator) == [0, 1, 2]


def test_a_long_run_does_not_store_its_state_at_every_step(traces, monkeypatch):
    monkeypatch.setattr(masking, "MOST_STATE_CHARACTERS", 1000)
    line(**{f"step{n}": lambda state: {"notes": ["x" * 400]} for n in range(6)}).invoke(QUESTION)
    [trace] = traces()
    assert span(trace, "step1").inputs["notes"] == ["x" * 400]
    assert span(trace, "step5").inputs == masking.STATE_LEFT_OUT
    assert span(trace, "step5").outputs == {"notes": ["x" * 400]}


def test_runs_awaited_one_after_another_are_traces_of_their_own(traces):
    predict, chat = predictor(), scripted_chat_model("Grace")

    async def both(state):
        await chat.ainvoke("Who?")
        await predict.acall(question="Who?")

    async def main():
        for runnable in (line(both=both), RunnableLambda(str, name="plain"), line(both=both)):
            await runnable.ainvoke(QUESTION)
        await chat.ainvoke("Who?")
        await predict.acall(question="Who?")

    asyncio.run(main())
    name = type(chat).__name__
    run = f"LangGraph(both({CALL} {name}))"
    assert [shape(trace) for trace in traces()] == [run, "plain", run, name, CALL]


@pytest.mark.parametrize("track_usage", [False, True])
def test_the_traces_totals_are_the_reports_and_a_replay_adds_nothing(traces, track_usage):
    predict, chat = predictor(price=(1, 2), cache=True), scripted_chat_model("One two", price=(3, 4))

    class Both(dspy.Module):
        def forward(self, question):
            (RunnableLambda(str) | chat).batch([question, f"And {question}"])
            for number, _ in enumerate(chat.stream(f"{question}!")):
                reply = predict(question=f"{question} {number}")
            return reply

    graph = line(both=lambda state: {"answer": Both()(question=state["question"]).answer})
    rows = [dspy.Example(question=text).with_inputs("question") for text in ("Who?", "Why?")]
    for replayed in (False, True):
        with dspy.context(track_usage=track_usage):
            report = kit.evaluate(graph, lambda example, prediction: True, rows)
        found = [trace.info for trace in traces(run_id=report.run_id)]
        assert (len(found), report.score, report.usage.replayed.calls > 0) == (2, 1, replayed)
        assert sum((info.token_usage or {}).get("total_tokens", 0) for info in found) == report.usage.tokens
        assert sum((info.cost or {}).get("total_cost", 0) for info in found) == pytest.approx(report.usage.dollars)


def test_a_tuned_graphs_fingerprint_and_drift_are_tags(traces):
    def drift(state):
        for mark in context.trace_markers:
            mark({"kit.drift": "edited"})

    line(drift=drift).with_config(metadata={"kit_program": "abc"}).invoke(QUESTION)
    drift({})
    [trace] = traces()
    assert (trace.info.tags["kit.program"], trace.info.tags["kit.drift"]) == ("abc", "edited")


def test_tracing_and_a_programs_random_numbers_leave_each_other_alone(traces):
    graph = line(draw=lambda state: {"answer": random.random()})
    random.seed(1)
    with tracking.untraced():
        expected = graph.invoke(QUESTION)
    for _ in range(2):
        random.seed(1)
        assert graph.invoke(QUESTION) == expected
    assert len(traces()) == 2


def test_a_trace_continues_in_another_service(traces):
    def serve(headers):
        with mlflow.tracing.set_tracing_context_from_http_request_headers(headers):
            line(a=lambda state: {}).invoke(QUESTION)

    with mlflow.start_span("client"), ThreadPoolExecutor() as pool:
        pool.submit(serve, mlflow.tracing.get_tracing_context_headers_for_http_request()).result()
    assert [shape(trace) for trace in traces()] == ["client(LangGraph(a))"]


def test_a_users_attachment_and_prompt_are_kept_with_the_trace(traces, shared_folder):
    mlflow.genai.register_prompt("greeting", "Hello.")
    with mlflow.start_span("mine") as mine:
        mine.set_inputs(Attachment(content_type="image/png", content_bytes=b"a picture"))
        mlflow.genai.load_prompt("prompts:/greeting/1")
    assert len(traces(filter_string="prompt = 'greeting/1'")) == 1
    assert [path.read_bytes() for path in shared_folder.rglob(f"{mine.trace_id}/*/attachments/*")] == [b"a picture"]


def test_untraced_reaches_the_threads_of_a_batch(traces):
    with tracking.untraced():
        predictor().batch([dspy.Example(**QUESTION).with_inputs("question")] * 2, disable_progress_bar=True)
    assert traces() == []


def test_long_names_cost_no_trace(traces):
    graph = line(InMemorySaver(), a=lambda state: {})
    graph.invoke(QUESTION, {"configurable": {"thread_id": "t" * 9000}, "run_name": "n" * 400})
    with tracking.row_trace("row", {}, {"k" * 400: "v" * 9000}) as row:
        row.finish({}, {"s" * 400: 1}, "f" * 90_000)
    assert len(traces()) == 2


def test_a_models_key_and_headers_reach_no_span(traces):
    predict = dspy.Predict("question -> answer")
    predict.lm = scripted_lm({"answer": "Ada"})
    predict.lm.kwargs |= {"api_key": "first plain words", "extra_headers": {"X-Gate": "second plain words"}}
    chat = scripted_chat_model("Grace").bind(extra_headers={"X-Gate": "third plain words"})
    line(ask=lambda state: {"answer": predict(**QUESTION).answer + chat.invoke("Who?").text}).invoke(QUESTION)
    [trace] = traces()
    assert "plain words" not in trace.to_json()
