"""A `Host` runs a project's own agent files: it delegates, continues the agent, and asks before a write.

The model is a script, so this needs no key. With `Host("anthropic:sonnet", ...)` a real one decides.
"""

import asyncio
import json
import tempfile
from pathlib import Path

from retinue import Host, PermissionRequest
from retinue.protocol import Request, ToolCall
from retinue.testing import Scripted

FILES = {
    "notes.txt": "Ship on Friday.\nTODO: tell the customers\n",
    ".claude/agents/tidier.md": """\
---
description: Finds and closes open items in notes.
tools: Grep, Edit
---

You keep notes tidy.
""",
}


def call(tool: str, **arguments: str) -> list[ToolCall]:
    return [ToolCall("", tool, json.dumps(arguments))]


async def model(request: Request) -> str | list[ToolCall]:
    instructions, last = request.messages[0].content, request.messages[-1]
    if instructions.startswith("You keep notes tidy."):
        if last.role == "tool":
            return last.content
        if "Close it" in last.content:
            return call("edit_file", path="notes.txt", old_string="TODO", new_string="DONE")
        return call("grep", pattern="TODO")
    if last.content == "What is still open?":
        return call(
            "agent", subagent_type="tidier", name="tidy", description="find items", prompt="List them."
        )
    if last.content == "That is done.":
        return call("send_message", to="tidy", message="Close it.")
    return last.content


async def ask_the_user(request: PermissionRequest) -> bool:
    print(f"{request.agent_id} wants {request.tool} {request.arguments}: allowed\n")
    return True


async def main(root: Path) -> None:
    for name, text in FILES.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)

    async with (
        Host(Scripted(model), root=root, on_permission=ask_the_user) as host,
        host.conversation() as chat,
    ):
        for prompt in ("What is still open?", "That is done."):
            print(f"> {prompt}")
            result = await chat.run(prompt).result
            if result.outcome != "completed":
                raise SystemExit(f"{result.outcome}: {result.detail}")
            print(f"{result.text}\n")
    print((root / "notes.txt").read_text())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(main(Path(folder)))
