"""The story behind the stores in tests/stores/first, which the first release with stores wrote.

With that release installed, `python -m support.first_stores FOLDER_OR_DSN` writes one. The conversation
"done" ends, and "cut/short" is killed with one child finished, one at a prompt and one in an effect.
"""

import asyncio
import json
import os
import re
import signal
import sys

from retinue import AgentType, Host, Tools
from retinue.protocol import Reply, Spent, ToolCall
from retinue.stores import FileStore, PostgresStore
from retinue.testing import Scripted

JOBS = ["quick", "payer", "doer"]
REPORT = "Nothing to report. " * 700 + "The code word is heron. " + "Nothing to report. " * 200


def story(store, effects, on_permission, hold=None):
    """`hold` is awaited in the doer's effect. Each request costs one token, and is noted in `effects`."""

    def report() -> str:
        """Gives a long text."""
        return REPORT

    def deploy() -> str:
        """Is granted once, and called twice."""
        effects.append("deploy")
        return "Deployed."

    def pay() -> str:
        """Needs an approval."""
        effects.append("pay")
        return "Paid."

    async def effect() -> str:
        """Must not be done twice."""
        effects.append("effect")
        if hold:
            await hold()
        return "Done."

    def call(name, id=None, **arguments):
        return ToolCall(id or name, name, json.dumps(arguments))

    def decide(messages):
        job, step = messages[1].content, sum(message.role == "assistant" for message in messages)
        if job in JOBS:
            tool = {"payer": "pay", "doer": "effect"}.get(job)
            return [call(tool)] if tool and not step else f"ANSWER[{job}]"
        heard = "".join(message.content for message in messages[2:])
        if step == 0:
            return [call("report"), call("deploy")]
        if step == 1:
            return [call("agent", job, description=job, prompt=job, subagent_type="worker") for job in JOBS]
        if step == 2:
            path = re.search(r"[\w/.%-]*result-\w+\.txt", heard)[0]
            return [call("deploy", "again"), call("read_overflow", path=path, offset=13_000)]
        return " ".join(re.findall(r"ANSWER\[\w+\]|heron", heard))

    async def model(request):
        effects.append("request")
        said, spent = decide(request.messages), Spent(input_tokens=1, output_tokens=0)
        return Reply(said, spent=spent) if isinstance(said, str) else Reply("", tuple(said), spent)

    return Host(
        Scripted(model),
        store=store,
        workspace=False,
        agents=[AgentType("worker", "Does a job.")],
        tools=Tools(report, deploy, pay, effect),
        allow=["report", "effect"],
        on_permission=on_permission,
    )


async def write(place):
    store = PostgresStore(place) if "://" in place else FileStore(place, sync=True)

    async def hold():
        await asyncio.sleep(1)
        os.kill(os.getpid(), signal.SIGKILL)

    for id, paying, holding in (("done", "once", None), ("cut/short", "later", hold)):

        async def permit(request, paying=paying):
            return paying if request.tool == "pay" else "always"

        async with story(store, effects := [], permit, holding) as host, host.conversation(id=id) as chat:
            print((await chat.run("Begin.").result).text, effects, flush=True)


if __name__ == "__main__":
    asyncio.run(write(sys.argv[1]))
