"""What a million sleeping conversations cost a worker, against a thousand and a hundred thousand.

    python benchmarks/sleepers.py [--sqlite] [--sizes 1000 100000 1000000]

The sleepers are seeded in bulk over the last 30 days, a hundred to an owner. Most are due next year, and a
tenth are listed as asking. Each has the transcript of one real conversation. The worker is another process.
"""

import argparse
import asyncio
import contextlib
import json
import random
import sqlite3
import statistics
import subprocess
import sys
import tempfile
import time
from datetime import UTC, datetime, timedelta

import psutil
import psycopg
from postgres import postgres

from retinue import Host
from retinue.hosting.conversations.mail import as_item
from retinue.protocol import Reply, Spent
from retinue.protocol.records import Posted
from retinue.stores.opening import open_store
from retinue.testing import Scripted

POSTS = 300
IDLE_SECONDS = 10

NUMBERS = (
    "WITH RECURSIVE numbers (n) AS (SELECT {first} UNION ALL SELECT n + 1 FROM numbers WHERE n < {last})"
)
SEED = (
    """
    INSERT INTO retinue2_conversations (id, owner, updated, said, wake_at, asking_since, input_tokens)
    SELECT 'c' || n, 'owner' || n / 100, {now} - n % 2591 * 1000, 'waiting',
        CASE WHEN n % 10 > 0 THEN {now} + 3e7 + n END,
        CASE WHEN n % 10 = 0 THEN {now} - n % 2591 * 1000 END, 1
    FROM numbers
    """,
    """
    INSERT INTO retinue2_lines SELECT 'c' || n, log, number, data FROM numbers CROSS JOIN retinue2_lines
    WHERE conversation = 'model' AND log = ''
    """,
    """
    INSERT INTO retinue2_usage (owner, span, start, shard, input_tokens)
    SELECT whose, span, ({now} - n % 2591 * 1000) / span * span, 0, count(*) FROM (
        SELECT n, 'owner' || n / 100 AS whose FROM numbers UNION ALL SELECT n, '%' FROM numbers) AS spenders,
        (SELECT 60 AS span UNION ALL SELECT 86400) AS spans
    GROUP BY 1, 2, 3 ON CONFLICT (owner, span, start, shard)
    DO UPDATE SET input_tokens = retinue2_usage.input_tokens + excluded.input_tokens
    """,
)


def seed(place, first, last):
    is_postgres = "://" in place
    connection = psycopg.connect(place) if is_postgres else sqlite3.connect(f"{place}/retinue.db")
    with contextlib.closing(connection):
        for statement in SEED:
            connection.execute((NUMBERS + statement).format(first=first, last=last, now=int(time.time())))
        if is_postgres:
            connection.execute("ANALYZE")
        connection.commit()
        if is_postgres:
            connection.execute("CHECKPOINT")  # or the seeding would still be written while the rest is timed


def host_on(store, on_request=None, **options):
    async def model(request):
        if on_request:
            on_request()
        return Reply("Noted.", spent=Spent(input_tokens=1, output_tokens=0))

    return Host(Scripted(model), store=store, workspace=False, **options)


async def work(place):
    """Prints the time of each model request."""
    async with host_on(open_store(place), lambda: print(time.time(), flush=True), worker=True):
        print("ready", flush=True)
        await asyncio.Event().wait()


async def milliseconds(call, repeats=30):
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        await call()
        times.append(time.perf_counter() - start)
    return round(statistics.median(times) * 1000, 2)


async def measure(host, store, place, size):
    choose, figures = random.Random(size), {"sleepers": size}
    with subprocess.Popen([sys.executable, __file__, "--work", place], stdout=subprocess.PIPE) as worker:
        try:
            await asyncio.to_thread(worker.stdout.readline)
            await asyncio.sleep(1)
            process = psutil.Process(worker.pid)
            before = sum(process.cpu_times()[:2])
            await asyncio.sleep(IDLE_SECONDS)
            figures["idle CPU %"] = round((sum(process.cpu_times()[:2]) - before) / IDLE_SECONDS * 100, 2)
            figures["idle MiB"] = round(process.memory_info().rss / 2**20, 1)
            waits = []
            for number in choose.sample(range(1, size + 1), POSTS):
                start = time.time()
                # Not by `send`, after which the sender would run it itself.
                store.post(f"c{number}", as_item(Posted(id=f"wake-{size}", text="Wake up.")))
                waits.append(float(await asyncio.to_thread(worker.stdout.readline)) - start)
                await asyncio.sleep(0.02)
        finally:
            worker.kill()
    percentiles = statistics.quantiles(waits, n=100, method="inclusive")
    figures["wake ms, median"], figures["wake ms, 99th"] = (
        round(percentiles[at] * 1000, 1) for at in (49, 98)
    )

    async def status():
        async with host.conversation(id=f"c{choose.randint(1, size)}") as chat:
            await chat.status()

    reads = {
        "list ms": lambda: host.conversations(),
        "list an owner's ms": lambda: host.conversations(owner="owner5", state="waiting"),
        "list a rare state ms": lambda: host.conversations(state="blocked"),
        "usage ms": lambda: host.usage(),
        "an owner's usage ms": lambda: host.usage(
            owner="owner5", since=datetime.now(UTC) - timedelta(hours=1)
        ),
        "status ms": status,
    }
    return figures | {name: await milliseconds(read) for name, read in reads.items()}


async def main(place, sizes):
    with contextlib.closing(open_store(place)) as store:
        async with host_on(store) as host:
            async with host.conversation(id="model") as chat:
                await chat.run("Hello.").result
            for seeded, size in zip([0, *sizes], sizes, strict=False):
                await asyncio.to_thread(seed, place, seeded + 1, size)
                print(json.dumps(await measure(host, store, place, size)), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--sizes", type=int, nargs="+", default=[1000, 100_000, 1_000_000])
    parser.add_argument("--sqlite", action="store_true", help="use a FileStore in place of PostgreSQL")
    parser.add_argument("--work", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.work:
        asyncio.run(work(arguments.work))
    with tempfile.TemporaryDirectory() if arguments.sqlite else postgres() as place:
        asyncio.run(main(place, sorted(arguments.sizes)))
