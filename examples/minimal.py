"""A parent that has two files reviewed side by side, each by a child of its own.

The models are scripts, so no key is needed. For a real one, use `retinue.backends.from_spec("ollama:NAME")`.
"""

import asyncio
import json

from retinue import AgentLoop, AgentType, Child, SpawnSpec, Subagents, System
from retinue.protocol import AgentChanged, Request, ToolCall
from retinue.testing import Scripted


async def lead(request: Request) -> str | list[ToolCall]:
    if reviews := [message.content for message in request.messages if message.role == "tool"]:
        return "\n".join(reviews)
    return [
        ToolCall(f"call-{number}", "task", json.dumps({"agent-type": "reviewer", "prompt": path}))
        for number, path in enumerate(["invoice.py", "tax.py"])
    ]


async def reviewer(request: Request) -> str:
    return f"{request.messages[-1].content} looks fine."


def spawn(spec: SpawnSpec) -> Child:
    loop = AgentLoop([Scripted(reviewer)], instructions="You review code.")
    return Child(loop.run(spec.prompt))


async def main() -> None:
    async with System() as system:
        subagents = Subagents(system, types=[AgentType("reviewer", "Reviews one file.")], spawn=spawn)
        run = AgentLoop([Scripted(lead)], provider=subagents).run("Review the billing code.")
        async for event in run.events():
            if isinstance(event, AgentChanged):
                print(f"{event.agent_id}: {event.state}")
        result = await run.result
    if result.outcome != "completed":
        raise SystemExit(f"{result.reason}: {result.detail}")
    print(result.text)


if __name__ == "__main__":
    asyncio.run(main())
