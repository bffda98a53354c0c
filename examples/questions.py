"""A child asks its parent a question, and goes on with the answer.

Both models are scripts, so this needs no key. Put a real backend in place of either `Scripted`.
"""

import asyncio
import json

from retinue import AgentLoop, AgentType, Child, SpawnSpec, Subagents, System, Tools, ask_parent
from retinue.protocol import Request, ToolCall, ToolEnded
from retinue.testing import Scripted


def call(name: str, arguments: dict[str, str]) -> ToolCall:
    return ToolCall("", name, json.dumps(arguments))  # the loop makes up the id


async def painter(request: Request) -> str | list[ToolCall]:
    last = request.messages[-1]
    if last.role == "user":
        return [call("ask_parent", {"question": "Which colour should the door be?"})]
    return f"The door is now {last.content}."


async def owner(request: Request) -> str | list[ToolCall]:
    last = request.messages[-1]
    if last.role == "user":
        return [call("task", {"agent-type": "painter", "prompt": "Paint the front door."})]
    if last.content.startswith("STATUS: interim"):
        return [
            call("task_answer", {"agent-id": "painter-1", "answer": "dark green"}),
            call("task_wait", {"agent-id": "painter-1"}),
        ]
    return f"The painter reports: {last.content}"


def spawn(spec: SpawnSpec) -> Child:
    loop = AgentLoop([Scripted(painter)], provider=Tools(ask_parent))
    return Child(loop.run(spec.prompt))


async def main() -> None:
    async with System() as system:
        subagents = Subagents(system, types=[AgentType("painter", "Paints things.")], spawn=spawn)
        run = AgentLoop([Scripted(owner)], provider=subagents).run("Have the door painted.")
        async for event in run.events():
            if isinstance(event, ToolEnded):
                print(f"--- {event.name} gave:\n{event.content}\n")
        result = await run.result
        if result.outcome != "completed":
            raise SystemExit(f"{result.outcome}: {result.detail}")
        print(result.text)


if __name__ == "__main__":
    asyncio.run(main())
