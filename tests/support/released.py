"""The story behind the transcripts in tests/durable/released, which release 0.1.0 wrote.

With that release installed, `python -m support.released FOLDER NAME` writes one.
"""

import asyncio
import json
import os
import signal
import sys
import tempfile
from pathlib import Path

from retinue import Catalog, Host, Tools
from retinue.backends import BackendError
from retinue.protocol import Reply, Spent, ToolCall
from retinue.testing import Scripted

MODES = {"agent": {"dialect": "agent"}, "task": {"dialect": "task", "background": True}}
JOBS = ["quick", "thinker", "doer"]
WINDOW = 24_000  # characters
ESSAY = "A long story. " * 350


def story(root, dialect, asked, effects, hold=None):
    """`hold` is awaited in the thinker's first request and in the doer's effect."""

    async def effect() -> str:
        """Must not be done twice."""
        effects.append(None)
        if hold:
            await hold()
        return "Done."

    def delegate(job):
        if dialect == "task":
            return ToolCall(job, "task", json.dumps({"agent-type": "general-purpose", "prompt": job}))
        arguments = {"description": job, "prompt": job, "run_in_background": job == "doer"}
        return ToolCall(job, "agent", json.dumps(arguments))

    async def decide(messages):
        job = messages[1].content
        if sum(len(message.content) for message in messages[1:]) > WINDOW:
            raise BackendError("too long", kind="overflow")
        asked.append(job)
        if messages[0].content.startswith("Summarise"):
            return "Stories were told."
        if messages[-1].content.startswith("Tell"):
            return ESSAY
        if job == "thinker" and hold:
            await hold()
        if job in JOBS:
            return (
                [ToolCall("e", "effect", "{}")] if (job, len(messages)) == ("doer", 2) else f"ANSWER[{job}]"
            )
        if len(messages) == 2:
            return [delegate(each) for each in JOBS]
        heard = "".join(message.content for message in messages)
        return "All done." if all(f"ANSWER[{each}]" in heard for each in JOBS) else "Waiting."

    async def model(request):
        said, spent = await decide(request.messages), Spent(input_tokens=1, output_tokens=0)
        return Reply(said, spent=spent) if isinstance(said, str) else Reply("", tuple(said), spent)

    options = {"catalog": Catalog([]), "tools": Tools(effect), "allow": ["effect"], **MODES[dialect]}
    return Host(Scripted(model), root=root, **options)


async def write(folder, name):
    ending, _, dialect = name.rpartition("-")

    async def hold():
        await asyncio.sleep(1)
        os.kill(os.getpid(), signal.SIGKILL)

    host = story(tempfile.mkdtemp(), dialect, [], [], hold if ending == "killed" else None)
    async with host, host.conversation(session=Path(folder, f"{name}.jsonl")) as chat:
        if ending == "overflow":
            while (await chat.run("Tell me a story.").result).reason != "context-overflow":
                pass
        else:
            await chat.run("Begin.").drained


if __name__ == "__main__":
    asyncio.run(write(*sys.argv[1:]))
