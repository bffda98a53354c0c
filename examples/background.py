"""A parent starts two children in the background and ends its turn. Each answer wakes it.

The application adds a job of its own to the same bus. The models are scripts, so this needs no key.
"""

import asyncio
import json

from retinue import AgentLoop, AgentType, Child, CompletionBus, SpawnSpec, Subagents, System
from retinue.protocol import Deliverable, Request, ToolCall
from retinue.testing import Scripted

TEXTS = ["No answer is lost or said twice", "Stop means stop"]


async def counter(request: Request) -> str:
    words = request.messages[-1].content.split()
    await asyncio.sleep(0.02 * len(words))  # a longer job ends later
    return f"{len(words)} words."


async def parent(request: Request) -> str | list[ToolCall]:
    if not any(message.role == "assistant" for message in request.messages):
        return [ToolCall("", "task", json.dumps({"agent-type": "counter", "prompt": text})) for text in TEXTS]
    arrivals = [message for message in request.messages if message.role == "user" and message.origin]
    return f"I have {len(arrivals)} of 3 results."


def spawn(spec: SpawnSpec) -> Child:
    return Child(AgentLoop([Scripted(counter)]).run(spec.prompt))


async def main() -> None:
    async with System() as system:
        bus = CompletionBus(system)
        types = [AgentType("counter", "Counts the words of its prompt.")]
        subagents = Subagents(system, types=types, spawn=spawn, background=True)
        loop = AgentLoop([Scripted(parent)], provider=subagents, bus=bus)

        await bus.open("letters", "job")  # the run does not end while this is open
        run = loop.run("Measure both texts.")
        letters = await asyncio.to_thread(lambda: sum(map(str.isalpha, "".join(TEXTS))))
        await bus.settle(
            "letters", Deliverable("job", "[Automated] The letter count:", f"{letters} letters.")
        )

        result = await run.result
        if result.outcome != "completed":
            raise SystemExit(f"{result.outcome}: {result.detail}")
        for message in loop.messages:
            print(f"{message.role:>9}: {' '.join(message.content.split()) or '(tool calls)'}")


if __name__ == "__main__":
    asyncio.run(main())
