"""The CPU of one turn through a real SDK, in a conversation of 10 messages and in one of 500.

    .venv/bin/python benchmarks/long_conversation.py

In a turn, a server in another process streams 100 tokens and a call, and the tool returns 1,000 characters.
"Sending" is what bare aiohttp needs more to post the long request than the short one.
"""

import asyncio
import itertools
import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import aiohttp

from retinue import AgentLoop, Tools
from retinue.backends import Anthropic, OpenAI
from retinue.protocol import ToolCall

SHORT, LONG = 10, 500
TURNS = 5  # measured in each conversation, around its nominal length
CONVERSATIONS = 2
UNREAD_ROUTE = "/nowhere"


def serve() -> None:
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
    from support.model_server import Answer, ModelServer

    def answer(seen):
        if len(seen.messages) > int(seen.prompt) + TURNS:
            return "Done."
        return Answer("word " * 100, [ToolCall("", "read", json.dumps({"page": len(seen.messages)}))])

    with ModelServer(answer, record=False) as server:
        print(server.url, flush=True)
        sys.stdin.read()


async def turns(backend: OpenAI | Anthropic, messages: int) -> list[float]:
    """CPU seconds from each of the last tool calls to the next."""
    called_at = []

    async def read(page: int) -> str:
        """Read a page."""
        called_at.append(time.process_time())
        return f"{page:9} " * 100

    result = await AgentLoop([backend], provider=Tools(read), max_rounds=LONG).run(str(messages)).result
    assert result.text == "Done.", result
    return [after - before for before, after in itertools.pairwise(called_at)][-TURNS:]


async def sending(url: str, messages: int) -> float:
    body, costs = b" " * (messages * 875), []  # the mean size of a message on the wire
    async with aiohttp.ClientSession() as session:
        for _ in range(200):
            began = time.process_time()
            async with session.post(url + UNREAD_ROUTE, data=body) as response:
                await response.read()
            costs.append(time.process_time() - began)
    return statistics.median(costs)


async def measure(url: str) -> None:
    settings = {"base_url": f"{url}/v1", "api_key": "unused"}
    backends = {
        "chat completions": OpenAI("gpt-5", **settings),
        "Responses": OpenAI("gpt-5", api="responses", **settings),
        "Anthropic": Anthropic("claude-haiku-4-5", base_url=url, api_key="unused"),
    }
    extra = await sending(url, LONG) - await sending(url, SHORT)
    print(f"| Protocol | {SHORT} messages | {LONG} messages | of which sending | Ratio without it |")
    print("|---|---|---|---|---|")
    for name, backend in backends.items():
        costs: dict[int, list[float]] = {SHORT: [], LONG: []}
        for _, length in itertools.product(range(CONVERSATIONS), costs):
            costs[length] += await turns(backend, length)
        short, long = (statistics.median(each) for each in costs.values())
        figures = " | ".join(f"{seconds * 1000:.2f} ms" for seconds in (short, long, extra))
        print(f"| {name} | {figures} | {(long - extra) / short:.1f} |", flush=True)


def main() -> None:
    for name in [name for name in os.environ if name.startswith(("OPENAI_", "ANTHROPIC_"))]:
        del os.environ[name]
    command = [sys.executable, __file__, "serve"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:
        asyncio.run(measure(server.stdout.readline().strip()))


if __name__ == "__main__":
    serve() if sys.argv[1:] == ["serve"] else main()
