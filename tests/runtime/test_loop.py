import asyncio
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from langchain_openai import ChatOpenAI

import kit
from kit.runtime.threads import Threads
from kit.testing import ModelServer
from tests.shapes import chain, exact, rows, two_steps


@pytest.fixture
def chat():
    """A client that keeps its connections, as a module-level one does."""
    with ModelServer(lambda prompt: prompt.text.upper(), delay=0.01) as server:
        yield ChatOpenAI(model="m", base_url=server.url, api_key="none", max_retries=0, cache=False)


@pytest.fixture
def graph(chat):
    async def shout(state):
        return {"answer": (await chat.ainvoke(state["question"])).text}

    return chain(shout)


def test_a_client_serves_the_users_loop_and_the_kits_in_turn(graph):
    async def answers():
        states = await asyncio.gather(*(graph.ainvoke({"question": f"q{n}"}) for n in range(4)))
        return [state["answer"] for state in states]

    async def main():
        assert await answers() == ["Q0", "Q1", "Q2", "Q3"]
        assert kit.evaluate(graph, exact, rows(4)).score == 1
        assert await answers() == ["Q0", "Q1", "Q2", "Q3"]
        assert Threads(graph).run({"question": "q"}).values["answer"] == "Q"

    asyncio.run(main())


def test_threads_metrics_and_tools_can_use_a_client_again(graph, chat):
    async def judged(example, prediction):
        return (await chat.ainvoke(example.question)).text == prediction.answer

    @kit.tool
    async def ask(question: str) -> str:
        return (await chat.ainvoke(question)).text

    threads = Threads(graph)
    assert [threads.run({"question": text}).values["answer"] for text in "abc"] == ["A", "B", "C"]
    assert kit.evaluate(graph, judged, rows(3), workers=1).score == 1
    assert [ask.answer(question=text) for text in "abc"] == ["A", "B", "C"]


def test_what_belongs_to_the_users_loop_needs_aevaluate():
    async def main():
        loop = asyncio.get_running_loop()

        async def shout(state):
            loop.call_soon_threadsafe((ready := loop.create_future()).set_result, state["question"].upper())
            return {"answer": await ready}

        with pytest.raises(kit.KitError, match=r"another event loop.*await kit\.aevaluate"):
            kit.evaluate(chain(shout), exact, rows(2))
        assert (await kit.aevaluate(chain(shout), exact, rows(2))).score == 1

    asyncio.run(main())


def test_many_evaluations_share_a_loop_with_few_threads(graph):
    async def main():
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1))
        return await asyncio.gather(*(kit.aevaluate(graph, exact, rows(2)) for _ in range(3)))

    assert [report.score for report in asyncio.run(main())] == [1, 1, 1]


def test_acompile_gives_the_program_that_compile_gives(lm):
    splits = {"train": rows(8), "val": rows(6, 100), "test": rows(15, 200)}
    awaited = asyncio.run(kit.acompile(two_steps(), exact, **splits))
    assert awaited.comparison.verdict == "better"
    assert awaited.program.saved() == kit.compile(two_steps(), exact, **splits).program.saved()


def test_cancelling_aevaluate_starts_no_more_rows():
    started = []

    async def main():
        async def cancel(state):
            started.append(state["question"])
            evaluation.cancel()
            await asyncio.sleep(0.05)

        evaluation = asyncio.ensure_future(kit.aevaluate(chain(cancel), exact, rows(50), workers=1))
        with pytest.raises(asyncio.CancelledError):
            await evaluation

    asyncio.run(main())
    assert started == ["word0"]


def test_a_node_that_exits_leaves_the_loop_running(graph):
    async def leave(state):
        sys.exit(3)

    assert "SystemExit(3)" in kit.evaluate(chain(leave), exact, rows(1)).rows[0].error
    assert kit.evaluate(graph, exact, rows(1)).score == 1
