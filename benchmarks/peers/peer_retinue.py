"""Retinue: `Subagents` on the four actors, with an `AgentLoop` for each child."""

import workload  # isort: skip

import json

from retinue import AgentLoop, AgentType, Child, Subagents, System
from retinue.protocol import Reply, Spent, ToolCall
from retinue.testing import Scripted

SPENT = Spent(input_tokens=workload.TOKENS, output_tokens=workload.TOKENS)
SYSTEM = System()  # one for the process, as an application has


def scripted(script):
    async def respond(request):
        prompt = [m.content for m in request.messages if m.role == "user"][-1]
        reply = await script(prompt, [m.content for m in request.messages if m.role == "tool"])
        if isinstance(reply, str):
            return Reply(reply, spent=SPENT)
        fixed = {"agent-type": "worker"}
        calls = (ToolCall(c.id, c.name, json.dumps(c.arguments("prompt", **fixed))) for c in reply)
        return Reply("", tuple(calls), SPENT)

    return Scripted(respond)


def build(parent, child):
    model = scripted(child)

    def spawn(spec):
        return Child(AgentLoop([model], instructions="Do the job.").run(spec.prompt))

    subagents = Subagents(SYSTEM, types=[AgentType("worker", "Does one job.")], spawn=spawn, max_live=10**6)
    loop = AgentLoop([scripted(parent)], provider=subagents)

    async def run():
        started = loop.run("go")
        result = await started.result
        await started.drained
        return result.text

    return run


if __name__ == "__main__":
    workload.main("retinue", "retinue", build, within=SYSTEM)
