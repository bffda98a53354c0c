"""The whole-path workload: a real SDK, a model in another process (server.py), and a store that syncs.

Each `streamed_*.py` has an async context manager `contestant(url, folder)`. It gives a coroutine function
that holds one conversation, from a prompt to the parent's last words.
"""

import workload  # isort: skip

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
import uuid
from pathlib import Path

INSTRUCTIONS = "Do the job."
DESCRIPTION = "Does one job."
KEY = "unused"


async def look_up(page: int) -> str:
    """Look a page up."""
    return f"page-{page} " + "text " * 200


def sdk_client(url):
    """For the peers: the transport that Retinue uses, which costs less than the SDK's default."""
    from openai import AsyncOpenAI, DefaultAioHttpClient

    return AsyncOpenAI(base_url=url, api_key=KEY, http_client=DefaultAioHttpClient(trust_env=False))


def save(folder, state):
    """For a peer that has no store, but hands its state over."""
    with open(Path(folder, uuid.uuid4().hex), "wb") as file:
        file.write(state)
        file.flush()
        os.fsync(file.fileno())


async def measure(contestant, url, order, repeat):
    async def timed(converse, n):
        gc.collect()
        began = time.process_time()
        text = await converse(json.dumps({**order, "n": n}))
        cpu = time.process_time() - began
        assert text == "done" + " word" * 99, text
        return cpu

    with tempfile.TemporaryDirectory() as folder:
        async with contestant(url, folder) as converse:
            await timed(converse, 1)
            return statistics.median([await timed(converse, order["n"]) for _ in range(repeat)])


def main(contestant, tool, key, **fixed):
    """The parent delegates by calling `tool`, with the job under `key`."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--n", type=int, default=20, help="delegations in one parent turn")
    parser.add_argument("--pause", default="0", help="seconds between tokens")
    parser.add_argument("--repeat", type=int, default=5, help="timed runs")
    args = parser.parse_args()
    order = {"n": args.n, "tool": tool, "key": key, "fixed": fixed}
    command = [sys.executable, Path(workload.__file__).with_name("server.py"), args.pause]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:
        cpu = asyncio.run(measure(contestant, server.stdout.readline().strip(), order, args.repeat))
    print(json.dumps({**vars(args), "cpu_us_per_delegation": round(cpu / args.n * 1e6)}))
