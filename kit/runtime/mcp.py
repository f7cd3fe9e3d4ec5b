"""An MCP server's tools as kit tools, through the official client."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from anyio.from_thread import BlockingPortal, start_blocking_portal

from kit.errors import KitError, MissingExtra
from kit.runtime.tools import Tool, ToolError, tool
from kit.runtime.tools.wrapper import TIMEOUT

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
            client = stack.enter_context(
                portal.wrap_async_context_manager(Client(server, read_timeout_seconds=TIMEOUT))
            )
            listed = portal.call(_list_tools, client)
        except Exception as error:
            raise KitError(f"Cannot reach the MCP server: {_cause(error)}. Check its command or address.") from error
        if unknown := options.keys() - {each.name for each in listed}:
            raise KitError(f"The MCP server has no tool {min(unknown)!r}. It has: {', '.join(t.name for t in listed)}.")
        yield [_wrapped(portal, client, each, options.get(each.name, {})) for each in listed]
    finally:
        stack.close()  # not `with`: the client's task groups would wrap the caller's errors in ExceptionGroups


async def _list_tools(client: Client) -> list[types.Tool]:
    page = await client.list_tools()
    listed = list(page.tools)
    while page.next_cursor:
        page = await client.list_tools(cursor=page.next_cursor)
        listed += page.tools
    return listed


def _wrapped(portal: BlockingPortal, client: Client, listed: types.Tool, options: Mapping[str, Any]) -> Tool:
    read_only = bool(listed.annotations and listed.annotations.read_only_hint)
    settings = {"name": listed.name, "description": listed.description, "approve": not read_only, **options}
    send = partial(client.call_tool, listed.name, read_timeout_seconds=options.get("timeout", TIMEOUT))
    return tool(_caller(portal, send), schema=listed.input_schema, **settings)


def _caller(portal: BlockingPortal, send: Callable[..., Any]) -> Callable[..., Any]:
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
        return text if result.content or result.structured_content is None else result.structured_content

    return call


def _text_of(block: Any) -> str:
    """Text as it is; for an image, a sound or a link, a line that says what was there."""
    block = getattr(block, "resource", block)
    if hasattr(block, "text"):
        return block.text
    return f"[{block.mime_type or 'binary'} content{f' at {block.uri}' if hasattr(block, 'uri') else ''}]"


def _cause(error: BaseException) -> BaseException:
    return _cause(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error
