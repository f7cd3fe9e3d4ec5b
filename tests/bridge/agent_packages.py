"""Agents as other packages build them. Run as a script, it serves a saved program on one question."""

import sys

from langchain.agents import create_agent
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI

import kit


@tool
def shout(word: str) -> str:
    """Make a word loud."""
    return word.upper()


def deep_agent(model):
    from deepagents import create_deep_agent

    speller = {"name": "speller", "description": "Spells words.", "system_prompt": "You spell.", "tools": [shout]}
    return create_deep_agent(model, system_prompt="You delegate.", subagents=[speller])


def supervisor(model):
    from langgraph_supervisor import create_supervisor

    speller = create_agent(model, [shout], system_prompt="You spell.", name="speller")
    return create_supervisor([speller], model=model, prompt="You delegate.").compile()


def build(name, url):
    return globals()[name](ChatOpenAI(model="simulated", base_url=url, api_key="none"))


if __name__ == "__main__":
    name, url, path = sys.argv[1:]
    print(kit.load(path, build(name, url)).graph.invoke({"messages": ["word50"]})["messages"][-1].text)
