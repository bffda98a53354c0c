"""A child whose answer must fit a type. It gets the shape wrong once, is told why, and tries again.

The model is a script, so no key is needed. Here the program itself is the parent.
"""

import asyncio
import json
from dataclasses import dataclass
from typing import Literal

import msgspec

from retinue import AgentLoop, AgentType, Child, SpawnSpec, Subagents, System
from retinue.protocol import Request, ToolCall
from retinue.testing import Scripted


@dataclass
class Review:
    verdict: Literal["approve", "reject"]
    problems: list[str]


async def reviewer(request: Request) -> str:
    last = request.messages[-1]
    if last.origin is None:
        return '{"verdict": "not sure", "problems": []}'
    print(f"The child is told: {last.content}\n")
    return '{"verdict": "reject", "problems": ["Totals are rounded twice."]}'


def spawn(spec: SpawnSpec) -> Child:
    return Child(AgentLoop([Scripted(reviewer)], instructions="You review code.").run(spec.prompt))


async def main() -> None:
    async with System() as system:
        types = [AgentType("reviewer", "Reviews one file.", output=Review, output_retries=2)]
        subagents = Subagents(system, types=types, spawn=spawn)
        call = ToolCall("call-1", "task", json.dumps({"agent-type": "reviewer", "prompt": "Review tax.py."}))
        [result] = await subagents.execute_tool_calls([call])
    if result.is_error:
        raise SystemExit(result.content)
    print(msgspec.json.decode(result.content, type=Review))


if __name__ == "__main__":
    asyncio.run(main())
