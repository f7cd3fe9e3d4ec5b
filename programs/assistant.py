"""The voice assistant's tools. What each returns is read out as it is, so a request takes one model call."""

from typing import Literal

from langchain_core.tools import tool


@tool(return_direct=True)
def weather(city: str) -> str:
    """Get the forecast for a city."""
    return f"It will be mild in {city}."


@tool(return_direct=True)
def timer(minutes: int) -> str:
    """Start a countdown."""
    return f"{minutes} minutes, starting now."


@tool(return_direct=True)
def light(room: str, state: Literal["on", "off"]) -> str:
    """Switch a room's light."""
    return f"The {room} light is {state}."


@tool(return_direct=True)
def order(item: str, quantity: int) -> str:
    """Buy groceries for delivery."""
    raise ConnectionError("No shop is connected. An evaluation must use a stand-in for this tool.")


TOOLS = [weather, timer, light, order]
