import json
import subprocess
import sys
import textwrap

import dspy
import pytest
from langgraph.types import interrupt

import kit
from kit.testing import scripted_lm


def test_resuming_repeats_no_model_call_and_no_plain_function(parts, awaited, send, sent):
    calls = []

    def look(at: str) -> tuple:
        calls.append(at)
        return at, len(calls), object()

    def broken():
        calls.append("broken")
        raise ValueError("no")

    plan = [[("look", {"at": "a"}), ("broken", {})], [("look", {"at": "a"}), ("send", {"to": "ann"})]]
    lm = parts.planned_lm(plan)
    agent = parts.react_class("task -> answer", tools=[look, broken, kit.tool(send, approve=True)])
    agent.set_lm(lm)

    async def awork(state):
        return {"results": [(await agent.acall(task="go")).answer]}

    work = awork if awaited else lambda state: {"results": [agent(task="go").answer]}
    run = parts.run(parts.node(work), awaited=awaited).start()
    with dspy.context(trace=[]):
        assert run.answer(True).results == ["done"]
        assert len(dspy.settings.trace) == 3
    assert (calls, sent, len(lm.prompts)) == (["a", "broken", "a"], ["ann"], 3)


@pytest.mark.skipif(not dspy.__version__.startswith("3.4"), reason="Only DSPy 3.4 has the older loop.")
def test_the_older_loop_pauses_and_repeats_nothing(parts, awaited, send, sent):
    def broken():
        sent.append("broken")
        raise ValueError("no")

    turns = [("broken", {}), ("send", {"to": "ann"}), ("finish", {})]
    replies = [{"next_thought": "Next.", "next_tool_name": name, "next_tool_args": args} for name, args in turns]
    agent = dspy.ReAct("task -> answer", tools=[broken, kit.tool(send, approve=True)])
    agent.set_lm(lm := scripted_lm([*replies, {"reasoning": "Sent.", "answer": "done"}]))

    async def awork(state):
        return {"results": [(await agent.acall(task="go")).trajectory]}

    work = awork if awaited else lambda state: {"results": [agent(task="go").trajectory]}
    (trajectory,) = parts.run(parts.node(work), awaited=awaited).start().answer(True).results
    assert "ValueError: no" in trajectory["observation_0"] and trajectory["observation_1"] == "sent hi to ann"
    assert (sent, len(lm.prompts)) == (["broken", "ann"], 4)


def test_plain_interrupts_and_subgraphs_in_tools_keep_their_own_answers(parts, send):
    gated = kit.tool(send, approve=True)
    inner = parts.node(lambda state: {"results": [gated(state["results"][0])]}).compile()

    def ask(question: str) -> str:
        return interrupt(question)

    def delegate(to: str) -> str:
        return inner.invoke({"results": [to]})["results"][0]

    plan = [[("ask", {"question": name}), ("delegate", {"to": name})] for name in ("ann", "bob")]
    run = parts.run(parts.react_graph([ask, kit.tool(delegate)], plan, False)).start()
    for answer in ("one", True, "two", True):
        run.answer(answer)
    assert run.results == ["one", "sent hi to ann", "two", "sent hi to bob"]


def test_a_pause_gets_out_of_a_streaming_node(parts, awaited, send, sent):
    agent = parts.react_class("task -> answer", tools=[kit.tool(send, approve=True)])
    agent.set_lm(lm := parts.planned_lm([[("send", {"to": "ann"})]]))
    run = parts.run(parts.node(kit.node(agent), dict), awaited=awaited)
    run.send({"task": "go"}, stream_mode=["custom", "values"])
    assert run.graph.get_state(run.config).interrupts[0].value["kind"] == "approval"
    assert run.answer(True, stream_mode=["custom", "values"]).state[-1][1]["answer"] == "done"
    assert (sent, len(lm.prompts)) == (["ann"], 2)


def test_react_sees_the_schema_and_survives_an_optimizers_copy(send):
    wrapped = kit.tool(send)
    seen = dspy.ReAct("task -> answer", tools=[wrapped]).deepcopy().tools["send"]
    assert (seen.func, seen.desc) == (wrapped, "Send a message.")
    assert [name for name, schema in seen.args.items() if "default" not in schema] == ["to"]


def test_a_node_that_neither_pauses_nor_acts_writes_no_records(parts, send):
    run = parts.run(parts.react_graph([kit.tool(send)], [[("send", {"to": "ann"})]], False))
    assert run.start().results == ["sent hi to ann"]
    assert not run.saver.records.items("t")


SCRIPT = """
    import json, os, signal, sys
    import dspy, kit
    from langgraph.graph import START, StateGraph
    from langgraph.types import Command
    from kit.testing import scripted_lm

    ReAct = dspy.ReActV2 if dspy.__version__.startswith("3.4") else dspy.ReAct

    def log(line):
        with open("log", "a") as file:
            file.write(line + "\\n")

    def reply(prompt):
        log("model")
        turn = sum(message["role"] == "assistant" for message in prompt.messages)
        # The wording differs in each process, as a sampled model's would.
        call = [("look", {}), ("send", {"text": str(os.getpid())}), ("submit", {"answer": "done"})][turn]
        return {"next_thought": "Next.", "tool_calls": {"tool_calls": [{"name": call[0], "args": call[1]}]}}

    def work(state):
        def look():
            log("look")
            return {"x", "y", "z"}

        @kit.tool(approve=True)
        def send(text: str):
            log("send")
            os.kill(os.getpid(), signal.SIGKILL)

        with dspy.context(lm=scripted_lm(reply)):
            return {"answer": ReAct("task -> answer", tools=[look, send])(task="go").answer}

    graph = StateGraph(dict).add_node(work).add_edge(START, "work").compile(checkpointer=kit.checkpointer("t.db"))
    for answer in json.loads(sys.argv[1]):
        given = {} if answer == "start" else answer and Command(resume=answer)
        state = graph.invoke(given, {"configurable": {"thread_id": "t"}})
        print(state["__interrupt__"][0].value["kind"] if "__interrupt__" in state else state["answer"])
"""


def test_new_processes_and_a_kill_between_effect_and_record(tmp_path):
    def process(*answers):
        done = subprocess.run(
            [sys.executable, "-c", textwrap.dedent(SCRIPT), json.dumps(answers)], capture_output=True, text=True
        )
        return done.returncode, done.stdout.split() or done.stderr

    assert process("start") == (0, ["approval"])
    assert process(True) == (-9, "")
    assert process(None, {"result": "sent"}) == (0, ["unknown_effect", "done"])
    assert (tmp_path / "log").read_text().split() == ["model", "look", "model", "send", "model"]
