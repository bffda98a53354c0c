"""The work behind a client's tool call, which may outlast several of its requests."""

import asyncio
import uuid
from collections import deque
from typing import Any

import msgspec

from retinue.integrations.foreign_calls import execute
from retinue.integrations.mcp import wording
from retinue.protocol import AgentChanged, AnyEvent, RequestStarted, Subagent, ToolCall, ToolStarted
from retinue.runs.core import current_core
from retinue.tools.approvals import Answer
from retinue.tools.base import Provider


class Job:
    """It listens to the serving run, if there is one, for news of the agent that the call is about."""

    def __init__(self, provider: Provider, tool: str, arguments: dict[str, Any]) -> None:
        self.tool, self.id = tool, f"mcp-{uuid.uuid4().hex}"
        self.agent_id = str(arguments.get("agent-id", ""))
        self.news: deque[str] = deque(maxlen=32)
        self.changed = asyncio.Event()
        self.reports = self.prompts = 0
        self.answer: asyncio.Future[Answer] | None = None  # of the prompt that it took to the client
        self.expiry: asyncio.TimerHandle | None = None
        self._run = current_core()
        if self._run:
            self._run.stream.listen(self.offer, from_start=False)
        call = ToolCall(self.id, tool, msgspec.json.encode(arguments).decode())
        self.began = asyncio.get_running_loop().time()
        self.task = asyncio.create_task(execute(self._run, provider, [call]))
        self.task.add_done_callback(self._ended)

    def offer(self, event: AnyEvent) -> None:
        if not isinstance(event, Subagent | AgentChanged):
            return
        if event.call_id == self.id:
            self.agent_id = event.agent_id
        if event.agent_id == self.agent_id and (line := _line(event)):
            self.news.append(line)
            self.changed.set()

    def _ended(self, _: object) -> None:
        if self._run:
            self._run.stream.unlisten(self.offer)
        self.changed.set()


def _line(event: AnyEvent) -> str | None:
    agent_id = ""
    while isinstance(event, Subagent):
        agent_id, event = event.agent_id, event.inner
    match event:
        case AgentChanged():
            return wording.progress(event.agent_id, event.state)
        case ToolStarted():
            return wording.progress(agent_id, f"using {event.name}")
        case RequestStarted():
            return wording.progress(agent_id, f"waiting for {event.model}")
    return None
