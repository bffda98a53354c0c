"""An MCP client delegates to a host's agents, and is asked for a permission.

The server is this same file, started with a folder as its argument.
"""

import asyncio
import sys
import tempfile
from pathlib import Path

from mcp import Client, StdioServerParameters, types

from retinue import Host
from retinue.integrations.mcp import serve_host
from retinue.protocol import Request, ToolCall
from retinue.testing import Scripted


async def model(request: Request) -> str | list[ToolCall]:
    if request.messages[-1].role == "tool":
        return "The note is written."
    return [ToolCall("1", "write_file", '{"path": "note.txt", "content": "Hello"}')]


async def serve(root: str) -> None:
    await serve_host(lambda on_permission: Host(Scripted(model), root=root, on_permission=on_permission))


async def person(context: object, params: types.ElicitRequestParams) -> types.ElicitResult:
    print(params.message)
    return types.ElicitResult(action="accept", content={"always": False})


async def main() -> None:
    with tempfile.TemporaryDirectory() as root:
        server = StdioServerParameters(command=sys.executable, args=[__file__, root])
        async with Client(server, elicitation_callback=person) as client:
            result = await client.call_tool("agent", {"description": "Note", "prompt": "Write a note."})
        print(result.content[0].text)
        assert Path(root, "note.txt").read_text() == "Hello"


if __name__ == "__main__":
    asyncio.run(serve(sys.argv[1]) if sys.argv[1:] else main())
