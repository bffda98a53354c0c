"""Whether one System leaks under a long mixed load: python benchmarks/soak.py [--delegations N]

Exits 1 if a bound is broken. Each part runs in a process of its own, and needs psutil.
"""

import argparse
import asyncio
import collections
import gc
import itertools
import json
import random
import re
import resource
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import psutil

from retinue import (
    AgentLoop,
    AgentType,
    Budget,
    Catalog,
    Child,
    CompletionBus,
    Host,
    Run,
    SpawnSpec,
    Subagents,
    System,
    Tools,
    ask_parent,
    current_run,
)
from retinue.backends import BackendError
from retinue.protocol import Reply, Request, Spent, ToolCall
from retinue.stores import FileStore
from retinue.testing import Scripted

MIB = 2**20
GROWTH_LIMIT = 5 * MIB
OPEN_FILES = 1024
WIDTH, AT_ONCE = 10, 8  # children in a turn, and conversations at a time
TURNS = 5  # of delegating, in a conversation
BEHAVIOURS = {"answer": 80, "ask": 6, "fail": 5, "delegate": 5, "bad-spawn": 2, "stop-parent": 2}
USAGE = Spent(input_tokens=100, output_tokens=10)

Finding = tuple[str, bool]  # what was measured, and whether it is within its bound


class Held(NamedTuple):
    threads: int
    tasks: int
    timers: int
    files: int


async def at_rest() -> tuple[int, Held]:
    """Resident memory, and what is held, once dropped handles have been cleared up."""
    for _ in range(3):
        gc.collect()
        await asyncio.sleep(0.3)  # an idle worker thread ends after half a second
    process, scheduled = psutil.Process(), asyncio.get_running_loop()._scheduled  # noqa: SLF001
    timers = sum(not timer.cancelled() for timer in scheduled)
    held = Held(threading.active_count(), len(asyncio.all_tasks()), timers, process.num_fds())
    return process.memory_info().rss, held


def call(tool: str, **arguments: object) -> ToolCall:
    return ToolCall("", tool, json.dumps(arguments))


class Load:
    """Seeded conversations. One in ten uses a `Host`, with transcripts, and the rest use the parts."""

    def __init__(self, system: System, root: str) -> None:
        self.system, self.random = system, random.Random(0)
        self.count: collections.Counter[str] = collections.Counter()
        self.backend = Scripted(self.reply)
        self.host = Host(self.backend, root=root, system=system, catalog=Catalog([]), max_live=2 * WIDTH)
        self.shared = self.new_pool(background=False, max_live=2 * WIDTH * AT_ONCE)

    def new_pool(self, background: bool, max_live: int = 2 * WIDTH) -> Subagents:
        def spawn(spec: SpawnSpec) -> Child:
            if spec.prompt.startswith("bad-spawn"):
                self.count["delegations"] += 1
                self.count["bad-spawn"] += 1
                raise OSError("no machine is free")
            return Child(self.new_loop(pool, background).run(spec.prompt))

        types = [AgentType("worker", "Works.")]
        pool = Subagents(
            self.system,
            types=types,
            spawn=spawn,
            inner=Tools(ask_parent),
            background=background,
            max_live=max_live,
        )
        return pool

    def new_loop(self, pool: Subagents, background: bool) -> AgentLoop:
        bus = CompletionBus(self.system, max_outstanding=2 * WIDTH) if background else None
        return AgentLoop([self.backend], provider=pool, system=self.system, bus=bus)

    def delegation(self, request: Request, behaviour: str) -> ToolCall:
        prompt = f"{behaviour} {self.random.random()}"
        if any(tool.name == "agent" for tool in request.tools):
            return call(
                "agent", description="job", prompt=prompt, run_in_background=self.random.random() < 0.5
            )
        return call("task", **{"agent-type": "worker", "prompt": prompt})

    async def reply(self, request: Request) -> Reply:
        await asyncio.sleep(0)
        run = current_run()
        assert run is not None
        said = await self.as_child(request, run) if run.parent else self.as_root(request)
        return Reply(said, spent=USAGE) if isinstance(said, str) else Reply("", tuple(said), USAGE)

    def as_root(self, request: Request) -> str | list[ToolCall]:
        calls = []
        for message in reversed(request.messages):
            if message.role == "assistant":
                break
            if message.content == "Delegate.":
                kinds = self.random.choices(list(BEHAVIOURS), list(BEHAVIOURS.values()), k=WIDTH)
                return [self.delegation(request, kind) for kind in kinds]
            for rest in message.content.split('Call task_answer with agent-id "')[1:]:
                calls.append(call("task_answer", **{"agent-id": rest.partition('"')[0], "answer": "Yes."}))
            if message.content.startswith("STATUS: interim"):
                calls.append(call("task_wait", **{"agent-id": message.content.split()[2]}))
        return calls or "Done."

    async def as_child(self, request: Request, run: Run) -> str | list[ToolCall]:
        if request.messages[-1].role != "user" or request.messages[-1].origin:
            self.count["answered"] += request.messages[-1].content == "Yes."
            return "Done."
        behaviour = request.messages[-1].content.split()[0]
        self.count["delegations"] += 1
        self.count[behaviour] += 1
        if behaviour == "fail":
            raise ConnectionError("the model is down")
        if behaviour == "stop-parent":
            assert run.parent is not None
            run.parent.cancel()
            await asyncio.Event().wait()
        if behaviour == "ask":
            return [call("ask_parent", question="May I?")]
        return [self.delegation(request, "answer")] if behaviour == "delegate" else "An answer. " * 50

    async def converse(self) -> None:
        self.count["conversations"] += 1
        kind = self.count["conversations"] % 10
        if kind == 0:
            async with self.host.conversation() as chat:
                return await self.take_turns(chat.run)
        pool = self.shared if kind < 4 else self.new_pool(background=kind > 6)
        return await self.take_turns(self.new_loop(pool, background=kind > 6).run)

    async def take_turns(self, start: Callable[[str], Run]) -> None:
        for turn in range(TURNS):
            run = start("Delegate.")
            if turn == 0:
                async for _ in run.events():
                    pass
            elif turn == 1:
                await run.subscribe(id).done
            self.count[(await run.result).outcome] += 1
            await run.drained

    async def until(self, delegations: int) -> None:
        async def client() -> None:
            while self.count["delegations"] < delegations:
                async with asyncio.timeout(120):
                    await self.converse()

        await asyncio.gather(*(client() for _ in range(AT_ONCE)))


async def mixed(options: argparse.Namespace, root: str) -> list[Finding]:
    async with System() as system:
        load = Load(system, root)
        async with load.host:
            async with load.host.conversation():
                pass  # from its first conversation on, a host keeps its temporary folder open
            _, first = await at_rest()
            await load.until(options.delegations // 10)
            warm, _ = await at_rest()
            await load.until(options.delegations)
            end, last = await at_rest()
            owned = await load.shared.owned_count()
    count = load.count
    mix = ("answered", "fail", "bad-spawn", "delegate", "cancelled")
    return [
        (f"{count['delegations']:,} delegations in {count['conversations']:,} conversations", True),
        (
            "{:,} answered questions, {:,} failed children, {:,} failed spawns, {:,} with a grandchild, "
            "{:,} cancelled runs".format(*(count[name] for name in mix)),
            all(count[name] for name in mix),
        ),
        (f"{count['failed']} root runs failed, {owned} children left", not (count["failed"] or owned)),
        (
            f"memory after the first tenth {warm / MIB:.1f} MiB, growth {(end - warm) / MIB:+.1f} MiB",
            end - warm < GROWTH_LIMIT,
        ),
        (f"at the start {first}, at the end {last}", first == last),
    ]


async def wide(options: argparse.Namespace, root: str) -> list[Finding]:
    """Every child is in the middle of a request at the same moment."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (OPEN_FILES, OPEN_FILES))
    everyone, files = asyncio.Barrier(options.children), []

    async def reply(request: Request) -> str | list[ToolCall]:
        if request.messages[1].content != "Delegate.":
            if await everyone.wait() == 0:
                files.append(psutil.Process().num_fds())
            return "ok"
        if results := [message.content for message in request.messages if message.role == "tool"]:
            return str(sum(text.startswith("ok") for text in results))
        return [call("agent", description="job", prompt=f"Job {n}") for n in range(options.children)]

    async with Host(
        Scripted(reply),
        root=root,
        catalog=Catalog([]),
        max_live=options.children,
        budget=Budget(max_agents=10**9),
    ) as host:
        async with asyncio.timeout(300):
            result = await host.run("Delegate.", session=Path(root, "s.jsonl")).result
    written = sum(b'"completed"' in path.read_bytes() for path in Path(root).glob("s.jsonl.d/*.jsonl"))
    text = f"{result.text} of {options.children} children at once answered, {written} transcripts are whole"
    return [
        (
            f"{text}, {max(files, default=0)} of {OPEN_FILES} files open",
            result.text == str(written) == str(options.children),
        )
    ]


async def finished(options: argparse.Namespace, root: str) -> list[Finding]:
    """One open conversation, whose agents each have a long history and give a short answer."""
    notes, history = iter(range(10**9)), 100_000

    async def reply(request: Request) -> str | Reply | list[ToolCall]:
        last = request.messages[-1]
        if request.messages[1].content != "Delegate.":
            if last.role == "user" and len(request.messages) == 2:
                return Reply(f"{next(notes):10}" * (history // 10), (call("list_files"),))
            return f"I hold {len(request.messages[2].content)} characters."
        if last.content == "Delegate.":
            return [call("agent", description="job", prompt=f"Job {next(notes)}") for _ in range(WIDTH)]
        if last.content == "Continue.":
            return [call("send_message", to="general-purpose-1", message="What do you hold?")]
        return last.content

    turns = max(10, options.children // WIDTH)
    async with Host(Scripted(reply), root=root, catalog=Catalog([])) as host, host.conversation() as chat:
        for turn in range(turns + 10):
            if turn == 10:
                warm, _ = await at_rest()
            await chat.run("Delegate.").drained
        end, _ = await at_rest()
        continued = f"I hold {history} characters." in (await chat.run("Continue.").result).text
    stored = turns * WIDTH * history
    return [
        (
            f"{turns * WIDTH:,} finished agents with {stored / MIB:.0f} MiB of history "
            f"add {(end - warm) / MIB:.1f} MiB of memory",
            end - warm < stored / 10,
        ),
        ("the oldest is continued with its history", continued),
    ]


class LongTalk:
    """A model with a window, which gives three children work in each turn and counts the answers it reads.

    Its summaries keep no fact, and one in five fails. Told to search, it follows the pointers that it sees.
    """

    WINDOW, CHILDREN = 32_000, 3  # tokens, and for each turn

    def __init__(self) -> None:
        self.unheard: set[str] = set()
        self.heard = self.repeated = self.summaries = self.no_summary = 0
        self.found: set[str] = set()
        self._random = random.Random(1)
        self._places: list[str] = []  # those left to read, with the one in hand last
        self._known: set[str] = set()
        self._text = ""  # of the one in hand, so far

    async def reply(self, request: Request) -> Reply:
        tokens = (
            sum(len(message.content) + 100 * len(message.tool_calls) for message in request.messages) // 4
        )
        if tokens > self.WINDOW:
            raise BackendError("too long", kind="overflow")
        spent = Spent(input_tokens=tokens, output_tokens=10)
        if not request.tools:
            return self.summary(spent)
        said = (
            self.search(request)
            if self._places or request.messages[-1].content == "Search"
            else self.say(request)
        )
        return Reply(said, spent=spent) if isinstance(said, str) else Reply("", tuple(said), spent)

    def summary(self, spent: Spent) -> Reply:
        if self._random.random() >= 1 / 5:
            self.summaries += 1
            return Reply("Many jobs were done. " * 40, spent=spent)
        self.no_summary += 1
        if self.no_summary % 3 == 0:
            raise BackendError("no summary today")
        return (
            Reply("Many jobs", spent=spent, truncated=True)
            if self.no_summary % 3 == 1
            else Reply("", spent=spent)
        )

    def search(self, request: Request) -> str | list[ToolCall]:
        """Reads a page in each round, and looks for facts and pointers in each finished text."""
        last = request.messages[-1]
        if last.role == "tool":
            page, _, footer = last.content.rpartition("\n\n[Characters")
            self._text += page
            if "offset=" not in footer:
                self._places.pop()
                self.look_through(self._text)
        elif not self._places:
            self.look_through("\n".join(message.content for message in request.messages))
        if not self._places or (last.role == "tool" and self._random.random() < 1 / 5):
            return "Searched."  # for now, since a run has only so many rounds
        return [call("read_overflow", path=self._places[-1], offset=len(self._text))]

    def look_through(self, text: str) -> None:
        self.found.update(re.findall(r"FACT\[(.*?)\]", text))
        new = sorted(set(re.findall(r"result-\w{16}\.txt", text)) - self._known)
        self._known.update(new)
        self._places += new
        self._text = ""

    @property
    def is_searching(self) -> bool:
        return bool(self._places)

    def say(self, request: Request) -> str | list[ToolCall]:
        last = request.messages[-1].content
        if last.startswith("Job"):
            return f"ANSWER[{last}] " + f"FACT[{last}] ".join(["It went well. " * 20] * 2)
        for message in itertools.takewhile(lambda each: each.role != "assistant", reversed(request.messages)):
            for job in re.findall(r"ANSWER\[(.*?)\]", message.content):
                self.heard += 1
                self.repeated += job not in self.unheard
                self.unheard.discard(job)
        if not last.startswith("Turn"):
            return "Noted."
        jobs = [f"Job {number} of {last}" for number in range(self.CHILDREN)]
        self.unheard.update(jobs)
        return [
            call("agent", description="job", prompt=job, run_in_background=job == jobs[1]) for job in jobs
        ]


async def long(options: argparse.Namespace, root: str) -> list[Finding]:
    """Each cost is a mean over many turns, since it rises and falls between summaries."""
    talk, failed, marks = LongTalk(), 0, []
    span, tenth = options.turns // 20, options.turns // 10
    host = Host(
        Scripted(talk.reply),
        store=FileStore(root),
        workspace=False,
        catalog=Catalog([]),
        context_window=talk.WINDOW,
    )

    async def take_turns(numbers: range) -> float:
        nonlocal failed
        async with host.conversation(id="long") as chat:
            began = time.process_time()
            for number in numbers:
                failed += (await chat.run(f"Turn {number}").result).outcome != "completed"
            return time.process_time() - began

    async def reopen() -> float:
        began = time.process_time()
        async with host.conversation(id="long") as chat:
            assert chat.messages  # entering alone reads nothing
            return time.process_time() - began

    async with host:
        done = 0
        for mark in (tenth, options.turns):
            await take_turns(range(done, mark - span))
            turns = reopenings = 0.0
            for first in (firsts := range(mark - span, mark, 5)):
                turns += await take_turns(range(first, min(first + 5, mark)))
                reopenings += await reopen()
            async with host.conversation(id="long"):
                marks.append(
                    (1000 * turns / span, 1000 * reopenings / len(firsts), (await at_rest())[0] / MIB)
                )
            done = mark
        summaries = f"{talk.summaries} summaries and {talk.no_summary} that failed"
        async with host.conversation(id="long") as chat:
            await chat.run("Search").result
            while talk.is_searching:
                failed += (await chat.run("Search").result).outcome != "completed"
    children = options.turns * talk.CHILDREN
    names = (("a turn", "ms of CPU"), ("reopening", "ms of CPU"), ("memory", "MiB"))
    return [
        (
            f"{options.turns:,} turns, {talk.heard:,} of {children:,} answers heard, {talk.repeated} twice, "
            f"{summaries}, {failed} runs failed",
            talk.heard == children and not (talk.repeated or talk.unheard or failed),
        ),
        (f"{len(talk.found):,} of {children:,} facts found again by pointers", len(talk.found) == children),
        *(
            (f"{name}: {early:.1f} {unit} at turn {tenth:,}, {late:.1f} at the end", late <= 1.5 * early)
            for (name, unit), early, late in zip(names, *marks, strict=True)
        ),
    ]


PARTS = {"mixed": mixed, "wide": wide, "finished": finished, "long": long}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--delegations", type=int, default=500_000, help="for the part `mixed`")
    parser.add_argument("--children", type=int, default=1000, help="for the parts `wide` and `finished`")
    parser.add_argument("--turns", type=int, default=10_000, help="for the part `long`")
    parser.add_argument("--part", choices=PARTS, help="by default all")
    options = parser.parse_args()
    if options.part is None:
        command = [sys.executable, __file__, *sys.argv[1:], "--part"]
        return int(any([subprocess.run([*command, part]).returncode for part in PARTS]))  # noqa: C419 (run all)
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as root:
        findings = asyncio.run(PARTS[options.part](options, root))
    print(f"{options.part}: {time.monotonic() - began:.0f} s, {time.process_time():.0f} s of CPU")
    for text, holds in findings:
        print(f"  {'ok    ' if holds else 'BROKEN'} {text}")
    return int(not all(holds for _, holds in findings))


if __name__ == "__main__":
    sys.exit(main())
