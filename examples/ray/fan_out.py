"""A parent has eight ranges of numbers searched for primes, by children on a Ray cluster.

With a cluster running: python examples/ray/fan_out.py
The models are scripts, so it needs no key.
"""

import asyncio
import json
import math

import ray

from retinue import AgentLoop, AgentType, Child, SpawnSpec, Subagents, System, Tools
from retinue.integrations.ray import RayPool
from retinue.protocol import Request, ToolCall
from retinue.testing import Scripted

CHILDREN, STEP = 8, 50_000


def count_primes(start: int, end: int) -> str:
    """Count the primes from start up to end."""
    count = sum(all(n % d for d in range(2, math.isqrt(n) + 1)) for n in range(max(start, 2), end))
    return f"{count} primes from {start} to {end}, counted on {ray.util.get_node_ip_address()}"


async def child_model(request: Request) -> str | list[ToolCall]:
    last = request.messages[-1]
    return last.content if last.role == "tool" else [ToolCall("count", "count_primes", last.content)]


async def parent_model(request: Request) -> str | list[ToolCall]:
    if answers := [message.content for message in request.messages if message.role == "tool"]:
        return "\n".join(answers)
    prompts = [json.dumps({"start": n * STEP, "end": (n + 1) * STEP}) for n in range(CHILDREN)]
    return [
        ToolCall(f"call-{n}", "task", json.dumps({"agent-type": "counter", "prompt": prompt}))
        for n, prompt in enumerate(prompts)
    ]


def build(spec: SpawnSpec) -> Child:
    """With `spawn=build` below, the same children would run in this process."""
    return Child(AgentLoop([Scripted(child_model)], provider=Tools(count_primes)).run(spec.prompt))


async def main() -> None:
    async with System() as system, RayPool(build) as pool:
        types = [AgentType("counter", "Counts primes.")]
        subagents = Subagents(system, types=types, spawn=pool.spawn, max_live=CHILDREN)
        result = await AgentLoop([Scripted(parent_model)], provider=subagents).run("Count the primes").result
    print(result.text)


if __name__ == "__main__":
    asyncio.run(main())
