"""What a Ray worker adds to a delegation, and what it gains for CPU-bound tools.

PYTHON=.venv/bin/python bash tests/ray_cluster/run.sh -- .venv/bin/python benchmarks/ray_cost.py
"""

import asyncio
import json
import os
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from retinue import AgentLoop, AgentType, Child, Run, SpawnSpec, Subagents, System, Tools
from retinue.integrations.ray import RayPool
from retinue.protocol import Reply, Request, Spent, ToolCall

ROUNDS = 5
IN_A_ROW, AT_ONCE = 200, 1000
STREAMS, TOKENS = 20, 5000
CRUNCHERS, STEPS = 8, 5_000_000
TYPES = [AgentType(name, f"It {name}.") for name in ("answers", "streams", "crunches")]


def crunch() -> int:
    """Add up squares, in pure Python."""
    return sum(number * number for number in range(STEPS))


class InstantModel:
    def __init__(self, name: str) -> None:
        self.name = name

    async def complete(self, request: Request, on_text: Callable[[str], None]) -> Reply:
        if self.name == "crunches" and request.messages[-1].role == "user":
            return Reply("", (ToolCall("call", "crunch"),))
        if request.messages[-1].is_error:
            return Reply(request.messages[-1].content)
        for number in range(TOKENS if self.name == "streams" else 1):
            on_text("word ")
            if number % 50 == 49:
                await asyncio.sleep(0)
        return Reply("done", spent=Spent(input_tokens=10, output_tokens=1))


def build(spec: SpawnSpec) -> Child:
    tools = Tools(crunch) if spec.type.name == "crunches" else None
    return Child(AgentLoop([InstantModel(spec.type.name)], provider=tools).run(spec.prompt))


class Timing(NamedTuple):
    wall: float
    cpu: float  # of the parent's process, Ray's threads included


async def delegate(system: System, spawn: Any, kind: str, width: int, batches: int = 1) -> Timing:
    subagents = Subagents(system, types=TYPES, spawn=spawn, max_live=width * batches)

    async def parent() -> None:
        for batch in range(batches):
            arguments = [json.dumps({"agent-type": kind, "prompt": f"{batch}.{n}"}) for n in range(width)]
            calls = [ToolCall(f"call-{n}", "task", each) for n, each in enumerate(arguments)]
            for result in await subagents.execute_tool_calls(calls):
                if result.content != "done":
                    raise RuntimeError(result.content)

    wall, cpu = time.perf_counter(), time.process_time()
    result = await Run.start(parent, system=system).result
    if result.outcome != "completed":
        raise SystemExit(f"a child failed: {result.detail}")
    return Timing(time.perf_counter() - wall, time.process_time() - cpu)


async def main() -> None:
    if "TEST_RAY_SCRATCH" not in os.environ:
        raise SystemExit(__doc__)
    async with System() as system, RayPool(build) as pool:

        async def compare(kind: str, width: int, batches: int = 1) -> list[Timing]:
            """The medians, local and on Ray. The two take turns, so that noise falls on both."""
            rounds = [
                [await delegate(system, spawn, kind, width, batches) for spawn in (build, pool.spawn)]
                for _ in range(ROUNDS)
            ]
            sides = zip(*rounds, strict=True)
            return [Timing(*map(statistics.median, zip(*side, strict=True))) for side in sides]

        def row(name: str, local: float, remote: float, unit: str) -> None:
            print(f"| {name} | {local:,.2f} {unit} | {remote:,.2f} {unit} | {remote - local:+,.2f} {unit} |")

        cold = await delegate(system, pool.spawn, "answers", 1)
        await delegate(system, pool.spawn, "answers", AT_ONCE)  # starts the other workers
        print(f"{os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}, medians of {ROUNDS}\n")
        print("| Measure | Local | On Ray | Difference |\n|---|---|---|---|")
        local, remote = await compare("answers", 1, IN_A_ROW)
        row("A delegation, one at a time", local.wall / IN_A_ROW * 1e3, remote.wall / IN_A_ROW * 1e3, "ms")
        local, remote = await compare("answers", AT_ONCE)
        row(
            f"A delegation, {AT_ONCE:,} at once",
            local.wall / AT_ONCE * 1e3,
            remote.wall / AT_ONCE * 1e3,
            "ms",
        )
        row("The parent's CPU for each of those", local.cpu / AT_ONCE * 1e3, remote.cpu / AT_ONCE * 1e3, "ms")
        local, remote = await compare("streams", STREAMS)
        scale = 1e6 / (STREAMS * TOKENS)
        row("The parent's CPU for a streamed token", local.cpu * scale, remote.cpu * scale, "µs")
        local, remote = await compare("crunches", CRUNCHERS)
        print(
            f"| {CRUNCHERS} children with a CPU-bound tool | {local.wall:.2f} s | {remote.wall:.2f} s "
            f"| {local.wall / remote.wall:.2f} times as fast |"
        )
        print(f"| The first delegation, which starts a worker (one run) | | {cold.wall:.2f} s | |")


if __name__ == "__main__":
    asyncio.run(main())
