"""Retinue's own figures, one JSON line for each case. Every case checks its answers."""

import argparse
import asyncio
import gc
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from retinue import AgentLoop, AgentType, Child, CompletionBus, Run, Session, Subagents, System, current_run
from retinue.protocol import Missed, Subagent, Token, ToolCall
from retinue.testing import Scripted

TYPES = [AgentType("worker", "Does one job.")]


def call(id, name, **arguments):
    return ToolCall(id, name, json.dumps({key.replace("_", "-"): value for key, value in arguments.items()}))


def jobs(count):
    return [call(f"call-{i}", "task", agent_type="worker", prompt=f"job {i}") for i in range(count)]


async def echo(request):
    return f"answer to {request.messages[-1].content}"


async def fan_out(system, count, model, session=None):
    """CPU microseconds for each of `count` delegations in one turn."""

    def spawn(spec):
        own = session.child(spec.agent_id) if session else None
        return Child(AgentLoop([model], session=own).run(spec.prompt), own.path if own else "")

    async def parent(request):
        answers = [message.content for message in request.messages if message.role == "tool"]
        assert answers in ([], [f"answer to job {i}" for i in range(count)])
        return "done" if answers else jobs(count)

    subagents = Subagents(system, types=TYPES, spawn=spawn, max_live=count)
    began = time.process_time()
    run = AgentLoop([Scripted(parent)], provider=subagents, session=session).run("go")
    await run.drained
    assert (await run.result).text == "done"
    return (time.process_time() - began) / count * 1e6


async def median_of(times, measure):
    await measure()
    return statistics.median([await measure() for _ in range(times)])


async def back_to_back(system):
    model, began = Scripted(echo), time.process_time()
    for _ in range(2000):
        await fan_out(system, 1, model)
    return {"cpu_us_per_run": (time.process_time() - began) / 2000 * 1e6}


async def transcripts(system):
    async def measure():
        with tempfile.TemporaryDirectory() as folder, Session(Path(folder, "run.jsonl")) as session:
            return await fan_out(system, 100, Scripted(echo), session)

    return {"cpu_us_per_delegation": await median_of(9, measure)}


async def cancel(system):
    async def measure():
        children, all_running = [], asyncio.Event()

        async def hang(request):
            children.append(current_run())
            if len(children) == 1000:
                all_running.set()
            await asyncio.Event().wait()

        async def parent(request):
            return jobs(1000)

        model = Scripted(hang)
        subagents = Subagents(
            system, types=TYPES, spawn=lambda spec: Child(AgentLoop([model]).run(spec.prompt)), max_live=1000
        )
        run = AgentLoop([Scripted(parent)], provider=subagents).run("go")
        await all_running.wait()
        began = time.perf_counter()
        run.cancel()
        await run.drained
        seconds = time.perf_counter() - began
        assert all(child.drained.done() and child.result.get().outcome == "cancelled" for child in children)
        return seconds

    return {"seconds_until_drained": await median_of(5, measure)}


async def time_to_parent(system, act, background, expected):
    """From what an idle child does to the parent's next model request, in milliseconds."""
    times = {}

    async def child(run):
        await asyncio.sleep(0.003)  # until the parent is parked and every thread is asleep
        times["acted"] = time.perf_counter()
        return await act(run)

    async def parent(request):
        if expected in request.messages[-1].content:
            times["heard"] = time.perf_counter()
        return jobs(1) if len(request.messages) == 1 else "done"

    subagents = Subagents(system, types=TYPES, spawn=lambda _: Child(Run.start(child)), background=background)
    bus = CompletionBus(system) if background else None
    await AgentLoop([Scripted(parent)], provider=subagents, bus=bus).run("go").drained
    return (times["heard"] - times["acted"]) * 1000


async def question(system):
    async def ask(run):
        await run.ask_parent("Which one?")

    return {"median_ms": await median_of(301, lambda: time_to_parent(system, ask, False, "Which one?"))}


async def wake(system):
    async def end(run):
        return "the answer"

    return {"median_ms": await median_of(301, lambda: time_to_parent(system, end, True, "the answer"))}


class Chatty:
    name = "chatty"

    async def complete(self, request, on_text):
        for index in range(300_000):
            on_text("word ")
            if index % 100 == 0:  # as when a network read holds that many
                await asyncio.sleep(0)
        return await Scripted(echo).complete(request, lambda _: None)


async def tokens(system):
    async def delegate(request):
        return jobs(1) if len(request.messages) == 1 else "done"

    def spawn(spec):
        deepest = spec.agent_id == "worker-3"
        loop = AgentLoop([Chatty()]) if deepest else AgentLoop([Scripted(delegate)], provider=subagents)
        return Child(loop.run(spec.prompt))

    subagents = Subagents(system, types=TYPES, spawn=spawn)
    count, began = 0, time.perf_counter()
    async for event in AgentLoop([Scripted(delegate)], provider=subagents).run("go").events():
        assert not isinstance(event, Missed)
        depth = 0
        while isinstance(event, Subagent):
            event, depth = event.inner, depth + 1
        count += depth == 3 and isinstance(event, Token)
    assert count == 300_000
    return {"tokens_per_second": count / (time.perf_counter() - began)}


async def start_up(system):
    def timed(*command):
        began = time.perf_counter()
        output = subprocess.run(command, check=True, capture_output=True, text=True).stdout
        return time.perf_counter() - began, output

    def importing(statement):
        code = f"import time; t = time.perf_counter(); {statement}; print(time.perf_counter() - t)"
        return statistics.median([float(timed(sys.executable, "-c", code)[1]) for _ in range(10)][1:])

    helps = [timed(Path(sys.executable).with_name("retinue"), "--help")[0] for _ in range(10)][1:]
    return {
        "import_s": importing("import retinue"),
        "import_everything_s": importing("from retinue import *"),
        "help_s": statistics.median(helps),
    }


CASES = {
    case.__name__: case for case in (back_to_back, transcripts, cancel, question, wake, tokens, start_up)
}


async def main(names):
    for name in names:
        gc.collect()
        async with System() as system:
            figures = await CASES[name](system)
        print(
            json.dumps({"case": name, **{key: round(value, 3) for key, value in figures.items()}}), flush=True
        )


if __name__ == "__main__":
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or start-up would be mostly compiling
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=list(CASES), default=list(CASES))
    asyncio.run(main(parser.parse_args().cases))
