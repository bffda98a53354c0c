"""An asyncio daemon: many conversations on one `Host`, a clean SIGTERM, and a restart that loses nothing.

    python examples/daemon.py                  serves 20 tickets, and exits
    python examples/daemon.py --state DIR      keeps the transcripts: stop it half way, and start it again

The model is a script, so no key is needed. For a real one, give `Host` a spec such as "anthropic:sonnet".
"""

import argparse
import asyncio
import json
import signal
import tempfile
from pathlib import Path

from retinue import Catalog, Host
from retinue.protocol import Request, ToolCall
from retinue.testing import Scripted


async def serve(host: Host, ticket: str, state: Path) -> None:
    """One conversation. What an earlier process finished is read from the transcript, not asked again."""
    async with host.conversation(session=state / f"{ticket}.jsonl") as chat:
        result = await chat.run(None if chat.session.messages() else f"Look into {ticket}.").result
    print(f"{ticket}: {result.outcome}: {result.detail or result.text}", flush=True)


async def main(state: Path, tickets: int, think: float) -> None:
    host = Host(scripted_model(think), root=state, catalog=Catalog([]), max_requests=8)
    async with host, asyncio.TaskGroup() as group:
        tasks = [group.create_task(serve(host, f"ticket-{n}", state)) for n in range(1, tickets + 1)]

        def stop() -> None:
            # Leaving a conversation stops its run and every descendant, and closes its transcript.
            print("stopping", flush=True)
            for task in tasks:
                task.cancel()

        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, stop)
    print(f"stopped; still working: {', '.join(host.system.stragglers) or 'nothing'}")


def scripted_model(think: float) -> Scripted:
    async def reply(request: Request) -> str | list[ToolCall]:
        await asyncio.sleep(think)
        prompt, heard = request.messages[1].content, [message.content for message in request.messages]
        if any(tool.name == "ask_parent" for tool in request.tools):  # only a child has that tool
            return "The logs are clean."
        if any("The logs are clean." in text for text in heard):
            return "Nothing is wrong."
        return [ToolCall("", "agent", json.dumps({"description": "Read the logs", "prompt": prompt}))]

    return Scripted(reply)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--state", type=Path, help="where transcripts are kept; by default they are not")
    parser.add_argument("--tickets", type=int, default=20)
    parser.add_argument("--think", type=float, default=0.02, help="seconds that each model request takes")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.state or Path(scratch)
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        asyncio.run(main(folder, options.tickets, options.think))
