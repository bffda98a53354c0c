"""An agent uses an MCP server's tool, and the server asks the person a question.

The server is this same file, started with the argument `server`.
"""

import asyncio
import sys
from typing import Annotated

from retinue import AgentLoop
from retinue.integrations.mcp import Elicitation, McpTools
from retinue.protocol import QuestionOutcome, Request, ToolCall
from retinue.testing import Scripted


def serve() -> None:
    from mcp.server.mcpserver import Elicit, MCPServer, Resolve
    from pydantic import BaseModel

    class Seat(BaseModel):
        side: str

    def ask_seat() -> Elicit[Seat]:
        return Elicit("Window or aisle?", Seat)

    server = MCPServer("trains")

    @server.tool()
    def book(to: str, seat: Annotated[Seat, Resolve(ask_seat)]) -> str:
        """Book a seat on the next train."""
        return f"Booked: {to}, {seat.side} seat."

    server.run()


async def model(request: Request) -> str | list[ToolCall]:
    if request.messages[-1].role == "tool":
        return request.messages[-1].content
    return [ToolCall("1", "mcp__trains__book", '{"to": "Ghent"}')]


async def person(question: Elicitation) -> QuestionOutcome:
    print(f"{question.server} asks: {question.message}")
    return QuestionOutcome("accept", {"side": "window"})


async def main() -> None:
    servers = {"trains": {"command": sys.executable, "args": [__file__, "server"]}}
    async with McpTools(servers, on_elicit=person) as tools:  # or McpTools.from_config(".mcp.json")
        result = await AgentLoop([Scripted(model)], provider=tools).run("Get me to Ghent").result
    print(result.text)
    assert result.text == "Booked: Ghent, window seat."


if __name__ == "__main__":
    if sys.argv[1:] == ["server"]:
        serve()
    else:
        asyncio.run(main())
