"""Many users at once on one process, through restarts: python benchmarks/service.py [--users N]

One `Host` on a `FileStore` runs the support desk of examples/service. Every user follows their events, asks
for a refund, and approves it. The process gets SIGKILL half way through the asking, and SIGTERM half way
through the approving. All users share one socket, so no web framework is in the figures.
Exits 1 if a bound is broken. It needs psutil.
"""

import argparse
import asyncio
import collections
import contextlib
import json
import signal
import socket
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable
from pathlib import Path

import msgspec
import psutil

from retinue import AgentType, Budget, Host, current_run
from retinue.stores import FileStore
from retinue.stores.base import EVENTS

sys.path.insert(0, str(Path(__file__).parents[1] / "examples" / "service"))
from stand_in import stand_in

MODEL_SECONDS = 0.5
CONNECTS_A_SECOND = 400
TICK = 0.005
STALL_LIMIT = 0.05


# The process that is measured


async def find_order(number: str) -> str:
    """Look an order up."""
    return f"Order {number} is late."


async def refund(number: str) -> str:
    """Pay an order back."""
    return f"Order {number} is refunded to {current_run().deps}."


def options(user: str) -> dict:
    return {"deps": user, "budget": Budget(max_total_tokens=100_000)}


async def serve(folder: str, descriptor: int) -> None:
    """It reads lines of `[verb, user, text]`, and writes lines of `[kind, user, value]`."""
    reader, writer = await asyncio.open_connection(sock=socket.socket(fileno=descriptor))
    clerk = AgentType("clerk", "Looks into an order.", tools=[find_order, refund])
    host = Host(
        stand_in(MODEL_SECONDS),
        store=FileStore(folder),
        workspace=False,
        agents=[clerk],
        allow=["find_order"],
        on_permission=lambda request: "later",
    )
    outgoing: list[tuple[str, str, object]] = [("done", "", None)]

    async def tick() -> None:
        while True:
            due = time.perf_counter() + TICK
            writer.write(b"".join(msgspec.json.encode(each) + b"\n" for each in outgoing))
            outgoing.clear()
            await asyncio.sleep(TICK)
            outgoing.append(("stall", "", time.perf_counter() - due))

    async def obey(verb: str, user: str, text: str) -> None:
        async with host.conversation(id=user, keep_running=True, **options(user)) as chat:
            if verb == "send":
                chat.send(text)
            elif verb == "approve":
                assert await chat.answer(text, "once")
            else:
                outgoing.append(("done", user, None))
                async for event in chat.events(after=text):
                    outgoing.append(("event", user, event))
                return
        outgoing.append(("done", user, None))

    async with asyncio.TaskGroup() as tasks:
        ticking = tasks.create_task(tick())
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, reader.feed_eof)
        async with host:
            resuming = host.resume_all(options)
            async for line in reader:
                tasks.create_task(obey(*json.loads(line)))
            await resuming
        await asyncio.sleep(2 * TICK)
        ticking.cancel()
    writer.close()
    await writer.wait_closed()


# Its users


class User:
    def __init__(self, number: int) -> None:
        self.number, self.name = number, f"user{number}"
        self.events: list[dict] = []
        self.prompt: asyncio.Future[str] = asyncio.Future()
        self.answer: asyncio.Future[str] = asyncio.Future()

    def hear(self, event: dict) -> None:
        if innermost(event)["type"] != "token":
            self.events.append(event)
        if (awaited := innermost(event).get("awaiting")) and not self.prompt.done():
            self.prompt.set_result(awaited[0])
        if event["type"] == "run-ended" and event["reason"] != "suspended" and not self.answer.done():
            self.answer.set_result(event["text"])

    def check(self, store: FileStore) -> collections.Counter[str]:
        stored = [json.loads(line) for line in store.read(self.name, EVENTS)]
        kept = collections.Counter(text_of({**each["payload"], "cursor": str(each["id"])}) for each in stored)
        heard = collections.Counter(map(text_of, self.events))
        calls = [each["name"] for each in map(innermost, self.events) if each["type"] == "tool-ended"]
        right = f"Order {self.number} is refunded to {self.name}."
        return collections.Counter(
            events=len(stored),
            lost=(kept - heard).total(),
            doubled=(heard - kept).total(),
            disordered=[each["cursor"] for each in self.events] != [str(each["id"]) for each in stored],
            wrong=self.answer.result() != right or calls != ["find_order", "refund", "agent"],
        )


def innermost(event: dict) -> dict:
    return innermost(event["inner"]) if "inner" in event else event


def text_of(event: dict) -> str:
    return json.dumps(event, sort_keys=True)


class Server:
    """The process, as its users see it over all its lives."""

    def __init__(self, folder: str, users: list[User]) -> None:
        self.folder, self.users = folder, {user.name: user for user in users}
        self.stalls: list[float] = []
        self._awaited: dict[str, asyncio.Future[None]] = {}

    async def start(self) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            arguments = [__file__, "--serve", self.folder, str(theirs.fileno())]
            self.process = await asyncio.create_subprocess_exec(
                sys.executable, *arguments, pass_fds=[theirs.fileno()]
            )
        reader, self._writer = await asyncio.open_connection(sock=ours)
        started = self._awaited[""] = asyncio.Future()
        self._reading = asyncio.create_task(self._read(reader))
        await started
        self.empty = self.memory()
        await at_a_rate(list(self.users.values()), self.follow, CONNECTS_A_SECOND)

    async def stop(self, number: signal.Signals) -> None:
        self.process.send_signal(number)
        await self.process.wait()
        await self._reading
        self._writer.close()

    def memory(self) -> int:
        return psutil.Process(self.process.pid).memory_info().rss

    async def _read(self, reader: asyncio.StreamReader) -> None:
        while (line := await reader.readline()).endswith(b"\n"):
            kind, name, value = json.loads(line)
            if kind == "stall":
                self.stalls.append(value)
            elif kind == "event":
                self.users[name].hear(value)
            else:
                self._awaited.pop(name).set_result(None)

    async def _tell(self, verb: str, user: User, text: str) -> None:
        done = self._awaited[user.name] = asyncio.Future()
        self._writer.write(json.dumps([verb, user.name, text]).encode() + b"\n")
        await done

    async def follow(self, user: User) -> None:
        await self._tell("follow", user, user.events[-1]["cursor"] if user.events else "0")

    async def ask(self, user: User) -> None:
        await self._tell("send", user, f"Order {user.number} is late.")

    async def approve(self, user: User) -> None:
        await self._tell("approve", user, await user.prompt)


async def at_a_rate(users: list[User], act: Callable[[User], Awaitable[None]], rate: float) -> None:
    began = time.monotonic()
    async with asyncio.TaskGroup() as acts:
        for place, user in enumerate(users):
            await asyncio.sleep(began + place / rate - time.monotonic())
            acts.create_task(act(user))


async def drive(server: Server, users: list[User], rate: float) -> bool:
    async def in_two_halves(act: Callable[[User], Awaitable[None]], number: signal.Signals) -> None:
        """The signal comes once the first half is acknowledged, so its last runs are in mid-request."""
        await at_a_rate(users[::2], act, rate)
        await server.stop(number)
        await server.start()
        await at_a_rate(users[1::2], act, rate)

    await server.start()
    idle = (server.memory() - server.empty) / len(users) / 1024
    await in_two_halves(server.ask, signal.SIGKILL)
    await asyncio.gather(*(user.prompt for user in users))
    waiting = (server.memory() - server.empty) / len(users) / 1024
    await in_two_halves(server.approve, signal.SIGTERM)
    await asyncio.gather(*(user.answer for user in users))
    await server.stop(signal.SIGTERM)

    store, stalls = FileStore(server.folder), sorted(server.stalls)
    total = sum((user.check(store) for user in users), collections.Counter())
    median, p99 = stalls[len(stalls) // 2], stalls[len(stalls) * 99 // 100]
    print(f"{len(users)} users, {rate:g} messages or approvals a second, through SIGKILL and SIGTERM")
    print(f"events: {total['events']}, lost {total['lost']}, doubled {total['doubled']}")
    print(f"users with events out of order: {total['disordered']}, with a wrong outcome: {total['wrong']}")
    print(f"stalls: median {median * 1e3:.1f} ms, p99 {p99 * 1e3:.1f} ms, longest {stalls[-1] * 1e3:.0f} ms")
    print(f"memory for a conversation: {idle:.0f} KiB when empty, {waiting:.0f} KiB while its child waits")
    return set(total) == {"events"} and p99 < STALL_LIMIT


async def main(count: int, rate: float) -> bool:
    users = [User(number) for number in range(count)]
    with tempfile.TemporaryDirectory() as folder:
        server = Server(folder, users)
        try:
            async with asyncio.timeout(120 + 4 * count / rate):
                return await drive(server, users, rate)
        finally:
            with contextlib.suppress(ProcessLookupError):
                await server.stop(signal.SIGKILL)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--users", type=int, default=1000)
    parser.add_argument("--rate", type=float, default=70, help="messages or approvals a second")
    parser.add_argument("--serve", nargs=2, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.serve:
        asyncio.run(serve(given.serve[0], int(given.serve[1])))
    else:
        sys.exit(not asyncio.run(main(given.users, given.rate)))
