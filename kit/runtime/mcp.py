"""An MCP server's tools as kit tools, through the official client."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from anyio.from_thread import BlockingPortal, start_blocking_portal

from kit.errors import KitError, MissingExtra
from kit.runtime.schemas import problems
from kit.runtime.tools import Tool, ToolError, tool
from kit.runtime.tools.wrapper import TIMEOUT
from kit.values import digest

try:
    from mcp import Client, MCPError, StdioServerParameters, types
except ImportError as error:
    raise MissingExtra("mcp") from error


@contextmanager
def mcp_tools(server: Any, options: Mapping[str, Mapping[str, Any]] | None = None) -> Iterator[list[Tool]]:
    """Connect to a server and yield its tools, which serve sync and async callers until the block ends.

    `server` is a command as a list, or anything that `mcp.Client` takes. A tool needs approval unless the server marks
    it read-only. `options` maps a tool's name to arguments of `kit.tool`, which override that.
    """
    if isinstance(server, list):
        server = StdioServerParameters(command=str(server[0]), args=[str(word) for word in server[1:]])
    options = options or {}
    stack = ExitStack()
    try:
        portal = stack.enter_context(start_blocking_portal())
        try:
            # The client's own check of a result fails on patterns that Python's `re` lacks.
            connection = Client(server, read_timeout_seconds=TIMEOUT, validate_tool_results=False)
            client = stack.enter_context(portal.wrap_async_context_manager(connection))
            listed = portal.call(_list_tools, client)
        except Exception as error:
            raise KitError(f"Cannot reach the MCP server: {_cause(error)}. Check its command or address.") from error
        names = _portable_names([each.name for each in listed])
        if unknown := options.keys() - {*names, *names.values()}:
            raise KitError(f"The MCP server has no tool {min(unknown)!r}. It has: {', '.join(t.name for t in listed)}.")
        settings = {own: {"name": name, **options.get(own, options.get(name, {}))} for own, name in names.items()}
        yield [_wrapped(portal, client, each, settings[each.name]) for each in listed]
    finally:
        stack.close()  # not `with`: the client's task groups would wrap the caller's errors in ExceptionGroups


async def _list_tools(client: Client) -> list[types.Tool]:
    listed: dict[str, types.Tool] = {}
    cursors: list[str | None] = [None]
    while True:
        page = await client.list_tools(cursor=cursors[-1])
        listed |= {each.name: each for each in page.tools}
        if page.next_cursor in cursors:  # Any text is a cursor, even an empty one; one that comes again leads nowhere.
            return list(listed.values())
        cursors.append(page.next_cursor)


def _portable_names(names: list[str]) -> dict[str, str]:
    """Names that every provider takes. MCP also allows dots, a leading digit and 128 characters."""
    short = {name: re.sub(r"[^\w-]|^(?=[\d-])", "_", name, flags=re.ASCII) for name in names}
    uses = Counter(short.values())
    return {
        name: new if len(new) <= 64 and (new == name or uses[new] == 1) else f"{new[:55]}_{digest(name, 8)}"
        for name, new in short.items()
    }


def _wrapped(portal: BlockingPortal, client: Client, listed: types.Tool, options: Mapping[str, Any]) -> Tool:
    read_only = bool(listed.annotations and listed.annotations.read_only_hint)
    settings = {"description": listed.description, "approve": not read_only, **options}
    send = partial(client.call_tool, listed.name, read_timeout_seconds=options.get("timeout", TIMEOUT))
    return tool(_caller(portal, send, listed.output_schema), schema=listed.input_schema, **settings)


def _caller(portal: BlockingPortal, send: Callable[..., Any], schema: dict[str, Any] | None) -> Callable[..., Any]:
    def call(**arguments: Any) -> Any:
        try:
            result = portal.call(send, arguments)
        except MCPError as error:
            if error.code == types.REQUEST_TIMEOUT:
                raise TimeoutError(error.message) from error
            if error.code == types.CONNECTION_CLOSED:
                raise ConnectionError("the MCP server closed the connection") from error
            raise ToolError(error.message) from error
        text = "\n".join(map(_text_of, result.content))
        if result.is_error:
            raise ToolError(text)
        if schema and (wrong := problems(schema, result.structured_content)):
            raise ToolError(f"The tool ran, but its result does not fit its own schema: {'; '.join(wrong)}")
        if (structured := result.structured_content) is None or _says_it_all(result.content, structured):
            return text
        return f"{text}\n{json.dumps(structured, ensure_ascii=False)}" if result.content else structured

    return call


def _says_it_all(blocks: list[Any], structured: Any) -> bool:
    """Servers usually repeat a structured result as text, and wrap one that is no object as `{"result": ...}`."""
    texts = [_text_of(block) for block in blocks]
    values = [_parsed(text) for text in texts]
    return bool(blocks) and any(structured in (each, {"result": each}) for each in (*texts, *values, texts, values))


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text


def _text_of(block: Any) -> str:
    """Text as it is; for an image, a sound or a link, a line that says what was there."""
    block = getattr(block, "resource", block)
    if hasattr(block, "text"):
        return block.text
    return f"[{block.mime_type or 'binary'} content{f' at {block.uri}' if hasattr(block, 'uri') else ''}]"


def _cause(error: BaseException) -> BaseException:
    return _cause(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error
