"""The tool with which a model reads the rest of a long result."""

from typing import Annotated

from pydantic import Field

from kit.runtime.tools.failures import ToolError
from kit.runtime.tools.outputs import stored
from kit.runtime.tools.wrapper import Tool

PAGE = 4000


def _read_output(handle: str, start: Annotated[int, Field(ge=0)] = 0, find: str = "") -> str:
    """Read part of a long tool result, from character `start`, or from the next line that holds `find`."""
    text = stored(handle)
    if text is None:
        raise ToolError(f"No stored output has the handle {handle!r}.")
    if find:
        found = text.find(find, start)
        if found < 0:
            raise ToolError(f"{find!r} does not occur after character {start}.")
        start = max(text.rfind("\n", 0, found) + 1, found - PAGE // 2)
    end = start + PAGE
    more = f'\n[{len(text) - end} more: read_output(handle="{handle}", start={end})]' if end < len(text) else ""
    return text[start:end] + more


read_output = Tool.of(_read_output, name="read_output", max_output=None)
