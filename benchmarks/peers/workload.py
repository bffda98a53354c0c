"""The fan-out workload and the measuring code that every peer script shares.

A scripted model is an async function `(prompt, tool_results) -> reply`. The reply is
a string (final answer) or a list of `Call`. Each peer script adapts two such models,
parent and child, to its framework with `build(parent, child)`, which returns a
coroutine function that performs one parent run.
"""

import argparse
import asyncio
import contextlib
import gc
import json
import os
import re
import statistics
import tempfile
import threading
import time
from dataclasses import dataclass, field
from importlib.metadata import version

import psutil

# Peer scripts import this module first, so the peers see these at import time.
for name in [name for name in os.environ if name.startswith(("OPENAI_", "ANTHROPIC_", "DBOS", "PG"))]:
    del os.environ[name]
os.environ.update(
    DO_NOT_TRACK="1",
    LANGSMITH_TRACING="false",
    LANGCHAIN_TRACING_V2="false",
    OPENAI_AGENTS_DISABLE_TRACING="1",
    OTEL_SDK_DISABLED="true",
    PYDANTIC_AI_NO_BANNER="1",
    PYDANTIC_AI_NO_VERSION_CHECK="1",
)

PROCESS = psutil.Process()
TOKENS = 10  # input and output tokens that a non-streaming fake model call reports


@dataclass
class Call:
    """A delegation if `prompt` is set, otherwise a plain call of the tool `name`."""

    id: str
    prompt: str | None = None
    name: str = "task"
    args: dict = field(default_factory=dict)

    def arguments(self, prompt_key, **fixed):
        if self.prompt is None:
            return self.args
        return {prompt_key: self.prompt, **fixed, **self.args}


class FanOut:
    """The parent delegates `n` jobs in one turn and must see `n` answers in the next."""

    def __init__(self, n, sleep):
        self.n, self.sleep = n, sleep
        self.parent_calls = self.child_calls = 0
        self.live = self.live_peak = self.thread_peak = self.rss_peak = 0
        self.results = []

    def sample_rss(self):
        # Not ru_maxrss: that remembers the peak of the imports.
        self.rss_peak = max(self.rss_peak, PROCESS.memory_info().rss)

    async def parent(self, prompt, results):
        self.parent_calls += 1
        self.thread_peak = max(self.thread_peak, threading.active_count())
        if not results:
            return [Call(f"call-{i}", f"job-{i}") for i in range(self.n)]
        self.sample_rss()
        self.results = results
        return "done"

    async def child(self, prompt, results):
        self.child_calls += 1
        self.live += 1
        self.live_peak = max(self.live_peak, self.live)
        self.thread_peak = max(self.thread_peak, threading.active_count())
        if self.child_calls % 100 == 0:
            self.sample_rss()
        if self.sleep:
            await asyncio.sleep(self.sleep)
        self.live -= 1
        return "answer-" + re.search(r"job-(\d+)", prompt)[1]

    def check(self, output):
        seen = sorted(int(i) for r in self.results for i in re.findall(r"answer-(\d+)", r))
        assert output == "done", output
        assert (self.parent_calls, self.child_calls) == (2, self.n)
        assert seen == list(range(self.n)), f"{len(seen)} of {self.n} answers arrived"


async def measure(build, n, sleep, repeat):
    """Time `repeat` runs. Agents are built afresh for each, outside the timer."""
    warm = FanOut(1, 0)
    warm.check(await build(warm.parent, warm.child)())
    gc.collect()
    rss_before = PROCESS.memory_info().rss
    walls, cpus, rss_peak, threads, live = [], [], None, 0, 0
    for _ in range(repeat):
        work = FanOut(n, sleep)
        run = build(work.parent, work.child)
        gc.collect()
        wall, cpu = time.perf_counter(), time.process_time()
        output = await run()
        walls.append(time.perf_counter() - wall)
        cpus.append(time.process_time() - cpu)
        work.check(output)
        rss_peak = rss_peak or work.rss_peak  # first run only, whatever --repeat is
        threads, live = max(threads, work.thread_peak), max(live, work.live_peak)
    return {
        "wall_s": round(statistics.median(walls), 5),
        "cpu_s": round(statistics.median(cpus), 5),
        "cpu_us_per_delegation": round(statistics.median(cpus) / n * 1e6),
        "rss_growth_mib": round(max(0, rss_peak - rss_before) / 2**20, 1),
        "thread_peak": threads,  # sampled at every model call
        "live_children_peak": live,
    }


def parser():
    parser = argparse.ArgumentParser(description="A parent delegates to children with scripted models.")
    parser.add_argument("--n", type=int, default=10, help="delegations in one parent turn")
    parser.add_argument("--sleep", type=float, default=0, help="seconds per child model call")
    parser.add_argument("--repeat", type=int, default=5, help="timed runs")
    return parser


def main(peer, distribution, build, within=None):
    """`within` is an async context manager that the peer needs around all its runs."""
    args = parser().parse_args()

    async def measure_within():
        async with within or contextlib.nullcontext():
            return await measure(build, args.n, args.sleep, args.repeat)

    numbers = asyncio.run(measure_within())
    print(json.dumps({"peer": peer, "version": version(distribution), **vars(args), **numbers}))


def is_postgres(place):
    return place.startswith("postgresql://")


def main_durable(contestant):
    """`contestant(parent, child, place)` is open for all the runs, as a service is, and gives the run."""
    durable = parser()
    durable.add_argument("--postgres", help="the address of a database to use, in place of files")
    args, scripts = durable.parse_args(), {}

    async def measure_within(place):
        parent, child = (lambda *seen, role=role: scripts[role](*seen) for role in ("parent", "child"))
        async with contestant(parent, child, place) as run:

            def build(parent, child):
                scripts.update(parent=parent, child=child)
                return run

            return await measure(build, args.n, args.sleep, args.repeat)

    with tempfile.TemporaryDirectory() as folder:
        print(json.dumps(asyncio.run(measure_within(args.postgres or folder))))
