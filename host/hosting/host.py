"""`Host`: agent files, workspace tools and permissions, wired together."""

import asyncio
import contextlib
import os
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Literal, Self

from loguru import logger

from retinue.catalog import Catalog, CatalogError, project_memory
from retinue.delegation.pool import Pool
from retinue.hosting import wording
from retinue.hosting.chat import Chat
from retinue.hosting.member import Member, Tree
from retinue.hosting.models import Model, Models
from retinue.protocol import Message
from retinue.runs.budget import Budget
from retinue.runs.gate import Gate
from retinue.runs.run import Run
from retinue.system.system import System
from retinue.tools import Policy, Provider, Tools
from retinue.tools.policy import Prompt
from retinue.tools.rules import Rules
from retinue.transcript.session import Session

SessionLike = Session | str | os.PathLike[str]


class Host:
    """Runs conversations in a project. Use it with `async with`, or with `with` where no event loop runs.

    `max_live` and `max_depth` bound each conversation's tree, and `max_requests` the model requests
    in flight across all of them. `budget` is for each run, and `child_budget` for each child.
    """

    def __init__(
        self,
        model: Model | Sequence[Model],
        *,
        root: str | os.PathLike[str] = ".",
        base_url: str | None = None,
        catalog: Catalog | None = None,
        system: System | None = None,
        dialect: Literal["agent", "task"] = "agent",
        background: bool = False,
        instructions: str | None = None,
        tools: Provider | None = None,
        allow: Iterable[str] = (),
        deny: Iterable[str] = (),
        on_permission: Prompt | None = None,
        agent_models: Mapping[str, str] | None = None,
        budget: Budget | None = None,
        child_budget: Budget | None = None,
        max_live: int = 20,
        max_depth: int = 3,
        max_requests: int | None = None,
    ) -> None:
        if dialect not in ("agent", "task"):
            raise ValueError(f'dialect must be "agent" or "task", not {dialect!r}')
        for name, value, least in (
            ("max_live", max_live, 1),
            ("max_depth", max_depth, 0),
            ("max_requests", max_requests, 1),
        ):
            if value is not None and value < least:
                raise ValueError(f"{name} must be at least {least}, not {value!r}")
        self._root = Path(root).resolve()
        if not self._root.is_dir():
            raise ValueError(f"the root {os.fspath(root)} is not a folder")
        if tools is not None and not hasattr(tools, "tools_for_llm"):
            raise TypeError("tools must be a provider: wrap functions in Tools(...)")
        for name, given in (("budget", budget), ("child_budget", child_budget)):
            if not isinstance(given, Budget | None):
                raise TypeError(f"{name} must be a Budget, such as Budget(max_total_tokens=100_000)")
        deny = [deny] if isinstance(deny, str) else list(deny)
        self._policy = Policy(Tools(), allow=allow, deny=deny, on_permission=on_permission, root=self._root)
        self._models = Models(model, base_url, agent_models)
        self._catalog = Catalog.default(self._root) if catalog is None else catalog
        self._system, self._owns_system = system or System(), system is None
        self._dialect, self._uses_bus = dialect, dialect == "agent" or background
        self._instructions = wording.PARENT if instructions is None else instructions
        self._tools, self._budget, self._child_budget = tools, budget, child_budget
        may_delegate = self._catalog.agents and not any(map(Rules(deny=deny).hides, ("agent", "task")))
        self._max_live, self._max_depth = max_live, max_depth if may_delegate else 0
        self._gate = Gate(max_requests) if max_requests else None
        self._chats: dict[Chat, None] = {}
        self._draining: dict[Session | Path, Chat] = {}  # of `run`, by session
        self._closed = False

    @property
    def catalog(self) -> Catalog:
        return self._catalog

    @property
    def system(self) -> System:
        return self._system

    def run(
        self, prompt: str | Sequence[Message] | None = None, *, session: SessionLike | None = None
    ) -> Run:
        """A conversation of one run. Its transcript is closed once the run has drained."""
        key = session if session is None or isinstance(session, Session) else Path(session).resolve()
        chat = (key and self._draining.get(key)) or self.conversation(session=session)

        def release_if_drained(_: object = None) -> None:
            if not chat._undrained:
                if key:
                    self._draining.pop(key, None)
                chat._release()

        if key:
            self._draining[key] = chat
        try:
            run = chat.run(prompt)
        except BaseException:
            release_if_drained()
            raise
        run.drained.add_done_callback(release_if_drained)
        return run

    def conversation(self, *, session: SessionLike | None = None) -> Chat:
        """A session that has history is resumed. With none, the transcript is temporary."""
        if self._closed:
            raise RuntimeError("this Host has been closed")
        with contextlib.ExitStack() as undo:
            if session is None:
                folder = tempfile.TemporaryDirectory(prefix="retinue-", ignore_cleanup_errors=True)
                session = Path(undo.enter_context(folder), "session.jsonl")
            if not isinstance(session, Session):
                session = undo.enter_context(Session(session))
            cleanup = contextlib.ExitStack()
            chat = Chat(
                Member(self._new_tree(cleanup), session, self._models.own, self._root), self._gate, cleanup
            )
            cleanup.push(undo.pop_all())
        self._chats[chat] = None
        cleanup.callback(self._chats.pop, chat, None)
        return chat

    def _new_tree(self, cleanup: contextlib.ExitStack) -> Tree:
        try:
            memory = project_memory(self._root)
        except CatalogError as error:
            logger.warning("The project's notes are left out: {}", error)
            memory = ""
        pool = Pool(self._system, uses_bus=self._uses_bus, max_live=self._max_live)
        cleanup.callback(self._system._port.defer, pool.close)
        return Tree(
            catalog=self._catalog,
            models=self._models,
            pool=pool,
            policy=self._policy.over(Tools(), share_grants=False),
            tools=self._tools,
            dialect=self._dialect,
            max_depth=self._max_depth,
            instructions=self._instructions,
            memory=memory,
            budget=self._budget,
            child_budget=self._child_budget,
        )

    async def __aenter__(self) -> Self:
        if self._owns_system:
            await self._system.__aenter__()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._close()

    def __enter__(self) -> Self:
        if self._owns_system:
            self._system.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        try:
            if not self._system.loop.is_closed():
                asyncio.run_coroutine_threadsafe(self._close(), self._system.loop).result()
        finally:
            if self._owns_system:
                self._system.__exit__()

    async def _close(self) -> None:
        self._closed = True
        chats = list(self._chats)
        try:
            if self._owns_system:
                await self._system.__aexit__()
            else:
                await asyncio.gather(*(chat.__aexit__() for chat in chats))
        finally:
            for chat in chats:
                chat._release()
            await self._models.aclose()
