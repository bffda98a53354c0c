"""One agent's tools: the application's, and the built-in ones that it has not replaced."""

from collections.abc import Awaitable, Callable, Sequence

import msgspec

from retinue.hosting.agents.servers import AgentServers
from retinue.protocol import ToolSpec
from retinue.protocol.names import ASK_USER, DELEGATING
from retinue.protocol.records import PromptOpened
from retinue.runs.calls import CALL_ID
from retinue.tools import Provider, ToolError, ToolRegistry, Tools
from retinue.tools.approvals import Approvals, PermissionHandler
from retinue.tools.rules import RUN_BY_DEFAULT
from retinue.tools.wording import NOT_ANSWERED


class Toolbox(ToolRegistry):
    def __init__(
        self,
        theirs: Sequence[Provider],
        built_in: Sequence[Provider],
        on_first_use: Callable[[], Awaitable[None]] | None,
        servers: AgentServers | None,
    ) -> None:
        self._on_first_use, self._servers = on_first_use, servers
        self._first_built_in = len(theirs)
        super().__init__(*theirs, *built_in)

    @property
    def instructions(self) -> str:
        """Gives those of the agent's own servers, which are known only once they have started."""
        return self._servers.instructions if self._servers else ""

    async def tools_for_llm(self) -> list[ToolSpec]:
        tools = await super().tools_for_llm()
        if on_first_use := self._on_first_use:
            self._on_first_use = None
            await on_first_use()
        return tools

    def is_theirs(self, name: str) -> bool:
        return name in self._declarers and self._declarers[name][0] < self._first_built_in

    def replaces_built_in(self, name: str) -> bool:
        """Whether an application's tool has the name of a built-in one.

        That holds even if this agent lacks the built-in, unless it delegates: an application may bring those.
        """
        if not self.is_theirs(name):
            return False
        if name == "bash" or (name in RUN_BY_DEFAULT and name not in DELEGATING):
            return True
        return self._declarers[name][-1] >= self._first_built_in


def asking_the_user(approvals: Approvals, prompt: PermissionHandler) -> Provider:
    async def ask_user(question: str) -> str:
        """Ask the user, and wait for the answer. Use it for a decision or a fact that only they have."""
        arguments = msgspec.json.encode({"question": question}).decode()
        _, answer = await approvals.ask(
            prompt, PromptOpened(id="", call_id=CALL_ID.get() or "", tool=ASK_USER, arguments=arguments)
        )
        if answer.reply != "text":
            raise ToolError(f"{NOT_ANSWERED} {answer.text}".strip())
        return answer.text

    return Tools(ask_user, safe_to_repeat=[ASK_USER])
