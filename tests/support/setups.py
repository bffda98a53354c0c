"""Settings, hooks and plugins written for a test, and what a host warns of."""

import json

from retinue import Host

from support.harness import events_of, of_type, unwrapped
from support.projects import tool
from support.tool_calls import put


def settings(root, file=".claude/settings.json", hooks=None, **permissions):
    put(root, {file: json.dumps({"permissions": permissions, "hooks": hooks})})


def hook(event, command, matcher=""):
    return {event: [{"matcher": matcher, "hooks": [{"type": "command", "command": command}]}]}


def bash(command):
    return tool("bash", command=command)


def read(path):
    return tool("read_file", path=str(path))


def failed(results):
    return [result.is_error for result in results]


async def warnings_of(cast, root, **options):
    """Of one run of a new `Host`, at any depth."""
    async with Host(cast, root=root, **options) as host:
        run = host.run("go")
        events = await events_of(run)
        await run.drained
    assert (await run.result).outcome == "completed"
    return [log.message for log in of_type(map(unwrapped, events), "log") if log.level == "warning"]
