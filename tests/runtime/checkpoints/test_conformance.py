import asyncio

from langgraph.checkpoint.conformance import checkpointer_test, validate


def test_langgraphs_conformance_suite_passes(saver):
    @checkpointer_test(name="kit")
    async def make():
        yield saver

    results = asyncio.run(validate(make)).results.values()
    assert [failure for result in results for failure in result.failures] == []
    assert sum(result.tests_passed for result in results) >= 66
