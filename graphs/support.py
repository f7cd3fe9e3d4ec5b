"""A shop's support agent, in plain LangChain. Each run is given the shop as its context."""

from typing import Any

from langchain.agents import create_agent
from langchain_core.language_models import BaseChatModel

from programs.shop import POLICY, TOOLS, Shop


def build(model: BaseChatModel | str, checkpointer: Any = None) -> Any:
    return create_agent(model, TOOLS, system_prompt=POLICY, context_schema=Shop, checkpointer=checkpointer)
