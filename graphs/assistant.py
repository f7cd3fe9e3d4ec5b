"""A voice assistant as LangChain's own tutorials write one. It knows nothing of DSPy or of the kit."""

from collections.abc import Sequence
from datetime import date
from typing import Any

from langchain.agents import create_agent
from langchain_core.language_models import BaseChatModel
from langchain_core.tools import BaseTool


def build(model: BaseChatModel | str, tools: Sequence[BaseTool]) -> Any:
    prompt = f"You are a voice assistant. Today is {date.today():%d %B %Y}. Use a tool to do what the user asks."
    return create_agent(model, tools, system_prompt=prompt)
