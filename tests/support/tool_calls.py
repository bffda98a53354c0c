"""Calling providers, and real git repositories, for the tests of tools."""

import asyncio
import json
import subprocess

from retinue import AgentType, Host
from retinue.protocol import ToolCall, ToolResult, ToolSpec
from retinue.testing import Scripted
from retinue.workspace import plan_worktree, reopen_worktree


async def call(provider, tool, /, **arguments):
    [result] = await provider.execute_tool_calls([ToolCall("c", tool, json.dumps(arguments))])
    return result


async def succeeds(provider, tool, /, **arguments):
    result = await call(provider, tool, **arguments)
    assert not result.is_error, result.content
    return result.content


async def fails(provider, tool, /, **arguments):
    result = await call(provider, tool, **arguments)
    assert result.is_error, result.content
    return result.content


def calls_to(*tools):
    return [ToolCall(f"c{index}", tool) for index, tool in enumerate(tools)]


async def names_of(provider):
    return [spec.name for spec in await provider.tools_for_llm()]


class Recorder:
    """A provider whose tools answer with its label, and which remembers each batch."""

    def __init__(self, *tools, label="ran"):
        self.tools, self.label, self.batches = tools, label, []

    async def tools_for_llm(self):
        return [ToolSpec(tool, self.label, {}) for tool in self.tools]

    async def execute_tool_calls(self, calls):
        self.batches.append([call.name for call in calls])
        return [ToolResult(call.id, self.label) for call in calls]


async def written(path):
    """The text of a file, once another process has written a line to it."""
    while not (path.exists() and path.read_text().endswith("\n")):
        await asyncio.sleep(0.005)
    return path.read_text().strip()


def git(folder, *arguments):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.com"]
    done = subprocess.run(["git", *identity, *arguments], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def put(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def commit(folder, files):
    put(folder, files)
    git(folder, "add", "-A")
    git(folder, "commit", "-qm", "Change")
    return git(folder, "rev-parse", "HEAD")


def repository(folder, files):
    folder.mkdir(exist_ok=True)
    git(folder, "init", "-qb", "main")
    commit(folder, files)
    return folder


async def new_worktree(folder, name):
    return await reopen_worktree(await plan_worktree(folder, name))


async def results_for_code(root, *calls, **options):
    """Has a coded agent make each call, which is a tool's name and its arguments."""
    results = []

    async def lead(run, prompt):
        results.extend([await run.call(tool, **arguments) for tool, arguments in calls])
        return "done"

    agents = [AgentType("lead", "Leads.", code=lead)]
    async with Host(Scripted(lambda _: ""), root=root, agents=agents, main_agent="lead", **options) as host:
        await host.run("go").result
    return results
