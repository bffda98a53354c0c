"""examples/service over HTTP: python benchmarks/service.py [--workers 1 2] [--rate 150] [--store URL]

New users arrive at a steady rate. Each makes three acts, each on a random replica: a message, which streams
until a clerk asks for approval; the approval, which streams until the answer; and the bank's webhook. That
is five model requests of 0.1 s. With no --store it starts a PostgreSQL, which syncs each commit.
The replicas keep up if the last quarter of the users wait no longer than the first.
Exits 1 if any user gets a wrong answer. It needs the `dev` extra.
"""

import argparse
import asyncio
import contextlib
import json
import random
import resource
import statistics
import subprocess
import sys
import threading
import time
import uuid
from pathlib import Path

import aiohttp
import psutil
from postgres import postgres

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT / "tests"))
from support.front_end import serving  # noqa: E402


class Crowd:
    def __init__(self, session: aiohttp.ClientSession, replicas: list) -> None:
        self._session, self._urls = session, [each.url for each in replicas]
        self._hooks: dict[str, asyncio.Future[str]] = {}
        self.waits: list[float] = []
        loop = asyncio.get_running_loop()

        def read_hooks(replica) -> None:
            for line in replica.stdout:
                loop.call_soon_threadsafe(
                    self._hooks[line.split("=")[-1].strip()].set_result, line.split()[-1]
                )

        for replica in replicas:
            threading.Thread(target=read_hooks, args=[replica], daemon=True).start()

    async def _run(self, user: str, **body: object) -> dict:
        body = {"threadId": "t", "runId": "r", "messages": [], **body}
        url, began = f"{random.choice(self._urls)}/agent", time.monotonic()
        async with self._session.post(url, json=body, headers={"X-User": user}) as response:
            self.waits.append(time.monotonic() - began)
            return json.loads((await response.text()).rpartition("data: ")[2])

    async def _pay(self, order: str) -> None:
        async with self._session.post(random.choice(self._urls) + await self._hooks[order]) as response:
            assert await response.json()

    async def shop(self, order: str) -> float:
        """Gives the seconds from the message to the answer."""
        user, began = uuid.uuid4().hex, time.monotonic()
        self._hooks[order] = asyncio.Future()
        end = await self._run(user, messages=[{"id": "m", "role": "user", "content": f"{order} is late"}])
        [asked] = end["outcome"]["interrupts"]
        yes = {"interruptId": asked["id"], "status": "resolved", "payload": {"approved": True}}
        end, _ = await asyncio.gather(self._run(user, resume=[yes]), self._pay(order))
        assert end["result"] == f"Order {order} is refunded.", end
        return time.monotonic() - began


def cpu_seconds(processes: list[psutil.Process]) -> float:
    return sum(sum(each.cpu_times()[:4]) for each in processes if each.is_running())


async def measure(replicas: list, rate: float, seconds: float) -> None:
    ours = [psutil.Process(each.pid) for each in replicas]
    connector = aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(connector=connector, raise_for_status=True) as session:
        crowd = Crowd(session, replicas)
        await asyncio.gather(*(crowd.shop(str(10**6 + number)) for number in range(8)))  # to warm up
        database = [each for each in psutil.process_iter(["name"]) if each.info["name"] == "postgres"]
        crowd.waits.clear()
        before = cpu_seconds(ours), cpu_seconds(database), time.process_time()
        began, users = time.monotonic(), []
        for number in range(round(rate * seconds / 3)):
            await asyncio.sleep(began + 3 * number / rate - time.monotonic())
            users.append(asyncio.create_task(crowd.shop(str(number))))
        stories = await asyncio.gather(*users)
    acts, took = 3 * len(users), time.monotonic() - began - min(stories)
    after = cpu_seconds(ours), cpu_seconds(database), time.process_time()
    cpu = [1000 * (end - start) / acts for start, end in zip(before, after, strict=True)]
    print(f"{len(replicas)} workers, {rate:g} acts a second offered: {acts / took:.0f} done")
    for name, times in (("until an act is stored", crowd.waits), ("from message to answer", stories)):
        percentiles = statistics.quantiles(times, n=100)
        print(f"  {name}: median {percentiles[49]:.2f} s, 99% {percentiles[98]:.2f} s")
    quarter = len(stories) // 4
    first, last = statistics.median(stories[:quarter]), statistics.median(stories[-quarter:])
    print(f"  the first quarter of the users wait {first:.2f} s for their answers, and the last {last:.2f} s")
    print("  CPU ms an act: {:.1f} in workers, {:.1f} in the database, {:.1f} in this driver".format(*cpu))


def main(given: argparse.Namespace, store: str) -> None:
    command = [ROOT / "examples/service/app.py", "--store", store, "--port"]
    for workers in given.workers:
        with contextlib.ExitStack() as stack:
            replicas = [
                stack.enter_context(serving(*command, stdout=subprocess.PIPE)) for _ in range(workers)
            ]
            asyncio.run(measure(replicas, given.rate, given.seconds))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--workers", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rate", type=float, default=150, help="acts a second")
    parser.add_argument("--seconds", type=float, default=40)
    parser.add_argument("--store", help="a folder, or a postgresql:// address")
    given = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with contextlib.nullcontext(given.store) if given.store else postgres() as address:
        main(given, address)
