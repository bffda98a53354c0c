"""Projects with agent files, and one scripted model that plays every agent of a `Host`."""

import asyncio
import json
import re
from collections import defaultdict
from xml.etree import ElementTree

from retinue import Host
from retinue.protocol import ToolCall
from retinue.testing import Scripted

from support.agent_files import write_agent
from support.harness import Model, call


def project(root, **headers):
    """An agent file for each keyword, with those further lines of frontmatter."""
    for name, header in headers.items():
        file = root / ".claude" / "agents" / f"{name}.md"
        write_agent(file, f"description: The {name}.\n{header}".strip(), f"You are the {name}.")
    return root


class Cast(Scripted):
    """`cast[prompt]` is the `Model` of the agent whose first message ends so. The root's is "go"."""

    def __init__(self, *root_turns, **scripts):
        super().__init__(self._turn)
        self._models = defaultdict(Model, {name: Model(*turns) for name, turns in scripts.items()})
        self.root = self._models["go"] = Model(*root_turns)

    def __getitem__(self, prompt):
        return self._models[prompt]

    async def _turn(self, request):
        first = next(message for message in request.messages if message.role == "user")
        return await self[first.content.splitlines()[-1]].complete(request, lambda text: None)

    def results(self, prompt="go"):
        return self[prompt].seen("tool")

    def tools(self, prompt="go"):
        """Less the reader of long results, which every agent has."""
        return {tool.name for tool in self[prompt].requests[0].tools} - {"read_overflow"}

    def instructions(self, prompt="go"):
        return self[prompt].seen("system")[0].content

    def notifications(self, prompt="go"):
        """Parsed as XML, which fails if a child's text has broken the frame."""
        turns = [turn.content for turn in self[prompt].seen("user") if turn.content.startswith("<task-")]
        return [
            {part.tag: "".join(part.itertext()).strip() for part in ElementTree.fromstring(turn)}
            for turn in turns
        ]


class Pause:
    """A turn that lasts until it is released, and then is `then`."""

    def __init__(self, then="done"):
        self.reached, self._released, self._then = asyncio.Event(), asyncio.Event(), then

    async def __call__(self, request):
        self.reached.set()
        await self._released.wait()
        return self._then

    def releasing(self, turn="Waiting."):
        """Another agent's turn, which releases this one."""
        return lambda request: self._released.set() or turn

    def after(self, turn):
        """Another agent's turn, taken once this one has been reached."""

        async def later(request):
            await self.reached.wait()
            return turn

        return later


def tool(name, /, id=None, **arguments):
    """A call whose keys keep their underscores."""
    return ToolCall(call(name, id).id, name, json.dumps(arguments))


def agent(prompt, subagent_type=None, **more):
    named = {"subagent_type": subagent_type} if subagent_type else {}
    return tool("agent", **{"description": "a job", "prompt": prompt, **named, **more})


def background(prompt, subagent_type=None, **more):
    return agent(prompt, subagent_type, run_in_background=True, **more)


def send(to, message="Go on.", **more):
    return tool("send_message", to=to, message=message, **more)


def stop(agent_id):
    return call("task_stop", agent_id=agent_id)


def write(path, content="new\n"):
    return tool("write_file", path=path, content=content)


def agent_id_in(result):
    return re.search(r"^agent(?:Id|-id): (\S+)", result.content, re.MULTILINE)[1]


async def play(cast, root, system=None, *, prompt="go", session=None, **options):
    """One run of a new `Host`, which must complete."""
    async with Host(cast, root=root, system=system, **options) as host:
        run = host.run(prompt, session=session)
        await run.drained
    result = await run.result
    assert result.outcome == "completed", result
    return result
