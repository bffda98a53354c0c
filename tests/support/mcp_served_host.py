"""A host with a scripted model. As a program it serves the folder given as its argument over stdio.

The model takes its prompt as a command: `write N`, `ask`, `hang`, or anything else to echo.
"""

import asyncio
import json
import sys

from retinue import Host
from retinue.integrations.mcp import serve_host
from retinue.protocol import ToolCall
from retinue.testing import Scripted


async def model(request):
    prompt = [message.content for message in request.messages if message.role == "user"][-1]
    results = [message.content for message in request.messages if message.role == "tool"]
    print("stray output must not reach the client")
    match prompt.split():
        case [*_, "write", count] if len(results) < int(count):
            arguments = {"path": f"{len(results)}.txt", "content": "x"}
            return [ToolCall(f"w{len(results)}", "write_file", json.dumps(arguments))]
        case [*_, "ask"] if not results:
            return [ToolCall("q", "ask_parent", json.dumps({"question": "Which branch?"}))]
        case [*_, "hang"]:
            await asyncio.Event().wait()
    return results[-1] if results else f"heard {prompt}"


def make_host(root, on_permission):
    return Host(Scripted(model), root=root, on_permission=on_permission)


if __name__ == "__main__":
    asyncio.run(serve_host(lambda on_permission: make_host(sys.argv[1], on_permission)))
