"""An MCP server on the official SDK whose tools misbehave on request.

Arguments: `stdio`, `http` or `sse`, then `new` or `old` for the protocol. Over HTTP it prints its port.
"""

import asyncio
import json
import os
import socket
import sys

from mcp import MCPError, types
from mcp.server import Server
from mcp.server.stdio import stdio_server

TRANSPORT, PROTOCOL = sys.argv[1:]
FORM = {"type": "object", "properties": {"colour": {"type": "string"}}, "required": ["colour"]}
NAMES = ["echo", "about", "die", "hang", "hanging", "ask", "refuse", "a.b", "a_b", "long" * 30]
hanging = asyncio.Condition()
hung = []


async def list_tools(context, params):
    if NAMES[-1] == "not yet":
        NAMES[-1] = "at_last"
        raise MCPError(types.INTERNAL_ERROR, "try again")
    start = int(params.cursor) if params and params.cursor else 0
    page = [types.Tool(name=name, input_schema={"type": "object"}) for name in NAMES[start : start + 3]]
    return types.ListToolsResult(tools=page, next_cursor=str(start + 3) if start + 3 < len(NAMES) else None)


async def count_hanging(change):
    async with hanging:
        change(None)
        hanging.notify_all()


async def call_tool(context, params):
    arguments = params.arguments or {}
    answer = {"tool": params.name, **arguments}
    match params.name:
        case "about":
            headers = dict(context.request.headers) if TRANSPORT != "stdio" else {}
            answer = {"pid": os.getpid(), "env": dict(os.environ), "headers": headers}
            answer["protocol"] = context.session.protocol_version
        case "echo" if "add" in arguments:
            NAMES.append(arguments["add"])
            await context.session.send_tool_list_changed()
        case "die":
            print("out of cheese", file=sys.stderr, flush=True)
            os._exit(1)
        case "refuse":
            raise MCPError(types.INVALID_PARAMS, "not like that")
        case "hang":
            await count_hanging(hung.append)
            try:
                await asyncio.Event().wait()
            finally:
                await asyncio.shield(count_hanging(hung.remove))
        case "hanging":
            async with hanging:
                await hanging.wait_for(lambda: len(hung) == arguments["count"])
        case "ask":
            if PROTOCOL == "old":
                reply = await context.session.elicit_form(arguments["message"], FORM, context.request_id)
            elif params.input_responses:
                reply = params.input_responses["form"]
            else:
                form = types.ElicitRequestFormParams(message=arguments["message"], requested_schema=FORM)
                return types.InputRequiredResult(input_requests={"form": types.ElicitRequest(params=form)})
            answer = {"action": reply.action, "content": reply.content}
    return types.CallToolResult(content=[types.TextContent(text=json.dumps(answer))])


async def only_old(context, params):
    return types.DiscoverResult(supported_versions=["2025-11-25"], capabilities=types.ServerCapabilities())


def sse_app(server):
    from mcp.server.sse import SseServerTransport

    transport = SseServerTransport("/messages")

    async def app(scope, receive, send):
        if scope["type"] == "http" and scope["method"] == "POST":
            await transport.handle_post_message(scope, receive, send)
        elif scope["type"] == "http":
            async with transport.connect_sse(scope, receive, send) as (read, write):
                await server.run(read, write, server.create_initialization_options())

    return app


async def main():
    server = Server("fixture", on_list_tools=list_tools, on_call_tool=call_tool)
    if TRANSPORT != "stdio":
        import uvicorn

        if PROTOCOL == "old":
            server.add_request_handler("server/discover", types.RequestParams, only_old)
        listener = socket.create_server(("127.0.0.1", 0))
        print(listener.getsockname()[1], flush=True)
        app = server.streamable_http_app() if TRANSPORT == "http" else sse_app(server)
        await uvicorn.Server(uvicorn.Config(app, log_level="error", lifespan="auto")).serve([listener])
        return
    async with stdio_server() as (read, write):
        if PROTOCOL == "old":  # as a server from before `server/discover` answers it
            from mcp.shared.message import SessionMessage

            probe = (await read.receive()).message
            error = types.ErrorData(code=types.METHOD_NOT_FOUND, message="Method not found")
            await write.send(SessionMessage(types.JSONRPCError(jsonrpc="2.0", id=probe.id, error=error)))
        await server.run(read, write, server.create_initialization_options())


asyncio.run(main())
