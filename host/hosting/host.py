"""`Host`: agents, tools, permissions and a store, wired together."""

import asyncio
import inspect
import os
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Self, TypeVar

from loguru import logger

from retinue.agent_loop.loop import as_messages
from retinue.agent_loop.opening import Plan
from retinue.agent_loop.settings import Compact, Limits, check_compact
from retinue.catalog import Catalog
from retinue.delegation.pool import Pool
from retinue.delegation.subagents import AgentType
from retinue.hosting import wording
from retinue.hosting.assignment import Assignment
from retinue.hosting.chat import Chat, check_budget
from retinue.hosting.conversation import OpenConversation
from retinue.hosting.dialects import Dialect
from retinue.hosting.models import Model, Models
from retinue.hosting.project import Project
from retinue.hosting.roster import Roster
from retinue.hosting.shelf import SessionLike as SessionLike
from retinue.hosting.shelf import Shelf
from retinue.hosting.tree import Setup, Tree
from retinue.protocol import Attachment, LiveAgent, Message
from retinue.runs.budget import Budget
from retinue.runs.gate import Gate
from retinue.runs.hooks import Hooks, as_tuple
from retinue.runs.run import Run, run_of
from retinue.settings import Settings
from retinue.stores.base import InUse, Store
from retinue.system.future import Future, call_and_wait, spawn
from retinue.system.handle import core_of
from retinue.system.system import System
from retinue.system.threads import thread_future
from retinue.tools import Provider
from retinue.tools.desk import BrokerQueue, Desk, Prompt
from retinue.tools.sandbox import Sandbox, Shell
from retinue.transcript.session import Session

MAX_ROUNDS = 500

T = TypeVar("T")
Options = Mapping[str, Any] | None
Prepare = Callable[[str], Options | Awaitable[Options]]


class Host:
    """Runs conversations. Use it with `async with`, or with `with` where no event loop runs.

    `max_live` and `max_depth` bound each conversation's tree, and `max_requests` the model requests
    in flight across all of them. `budget` is for each run, and `child_budget` for each child.
    Without a `workspace` there are no file or shell tools, and nothing is read from `root`.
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
        store: Store | None = None,
        workspace: bool = True,
        agents: Iterable[AgentType] = (),
        hooks: Hooks | Sequence[Hooks] | None = None,
        trust: bool = False,
        settings_file: str | os.PathLike[str] | None = None,
        options: Mapping[str, Any] | None = None,
        request_timeout: float | None = None,
        outage_timeout: float = 3600,
        tool_timeout: float | None = 900,
        park_idle_timeout: float = 1800,
        context_window: int | None = None,
        compact: Compact | str = True,
        main_agent: str | None = None,
        prices: Mapping[str, Sequence[float]] | None = None,
        allow_private: Iterable[str] = (),
        sandbox: Sandbox | bool = True,
        pass_env: Iterable[str] = (),
        toolset: Literal["full", "small"] | None = None,
    ) -> None:
        if toolset not in (None, "full", "small"):
            raise ValueError(f'toolset must be "full" or "small", not {toolset!r}')
        if dialect not in ("agent", "task"):
            raise ValueError(f'dialect must be "agent" or "task", not {dialect!r}')
        for name, value, least in (
            ("max_live", max_live, 1),
            ("max_depth", max_depth, 0),
            ("max_requests", max_requests, 1),
        ):
            if value is not None and value < least:
                raise ValueError(f"{name} must be at least {least}, not {value!r}")
        folder = Path(root).resolve()
        if workspace and not folder.is_dir():
            raise ValueError(f"the root {os.fspath(root)} is not a folder")
        if tools is not None and not hasattr(tools, "tools_for_llm"):
            raise TypeError("tools must be a provider: wrap functions in Tools(...)")
        if store is not None and not hasattr(store, "claim"):
            raise TypeError("store must be a store, such as retinue.stores.FileStore(folder)")
        check_budget("budget", budget)
        check_budget("child_budget", child_budget)
        _check_prompt(on_permission)
        if catalog is None:
            catalog = Catalog.default(folder) if workspace else Catalog([], builtins=False)
        settings = Settings(folder, catalog, trust=trust, workspace=workspace, file=settings_file)
        catalog = settings.catalog
        stores = [getattr(store, "folder", None)]
        shell = settings.shell(Shell.given(sandbox, pass_env))
        project = (
            Project(settings, catalog, filter(None, stores), allow_private, shell) if workspace else None
        )
        self._given_rules = settings.given_rules(allow, deny)
        self._rules = settings.rules(self._given_rules)
        roster = Roster(catalog, agents, main_agent)
        models = Models(model, base_url, agent_models, options, prices)
        from_settings = settings.hooks(self._folder_of, roster.main.name if roster.main else "", shell.passed)
        summaries = models.given(compact)[0] if isinstance(compact, str) else compact
        check_compact(summaries)
        self._system, self._owns_system = system or System(), system is None
        self._setup = Setup(
            system=core_of(self._system),
            root=folder,
            settings=settings,
            project=project,
            roster=roster,
            models=models,
            tools=tools,
            dialect=dialect,
            toolset=toolset,
            uses_bus=dialect == "agent" or background,
            max_live=max_live,
            max_depth=max_depth,
            limits=Limits(
                max_rounds=MAX_ROUNDS,
                request_timeout=request_timeout,
                outage_timeout=outage_timeout,
                tool_timeout=tool_timeout,
                park_idle_timeout=park_idle_timeout,
                context_window=context_window,
            ),
            gate=Gate(max_requests) if max_requests else None,
            hooks=as_tuple(hooks) + as_tuple(from_settings),
            compact=summaries,
            child_budget=child_budget,
        )
        if roster.main:  # a file that cannot be obeyed stops the host, and not its first run
            settings.limit(roster.main)
            self._setup.skills_of(roster.main)
        self._instructions = wording.parent(workspace) if instructions is None else instructions
        self._budget, self._prompt, self._shelf = budget, on_permission, Shelf(store)
        # A program with one terminal counts on one prompt at a time, unless it says that it has many users.
        self._one_queue = None if store or not workspace else BrokerQueue(self._setup.system.port)
        self._open: dict[OpenConversation, None] = {}
        self._by_key: dict[str | Session | Path, OpenConversation] = {}
        self._listings: dict[object, set[str]] = {}  # the ids opened during each one that is under way
        self._closed = False

    @property
    def catalog(self) -> Catalog:
        return self._setup.roster.catalog

    @property
    def system(self) -> System:
        return self._system

    def run(
        self,
        prompt: str | Sequence[Message] | None = None,
        *,
        session: SessionLike | None = None,
        attachments: Sequence[Attachment] = (),
    ) -> Run:
        """A conversation of one run. Its transcript is closed once the run has drained."""
        plan = Plan("new", as_messages(prompt, attachments))
        key = session if session is None or isinstance(session, Session) else Path(session).resolve()

        def start() -> Run:
            conversation = self._find(key) or self._add(key, session)
            conversation.hold()
            try:
                conversation.hold_until_drained(run := conversation.start(plan))
            finally:
                conversation.let_go()
            return run_of(run)

        return self._on_loop(start)

    def conversation(
        self,
        *,
        session: SessionLike | None = None,
        id: str | None = None,
        deps: Any = None,
        budget: Budget | None = None,
        instructions: str | None = None,
        model: Model | Sequence[Model] | None = None,
        allow: Iterable[str] = (),
        deny: Iterable[str] = (),
        on_permission: Prompt | None = None,
        keep_running: bool = False,
    ) -> Chat:
        """The conversation `id` in the host's store, or the one in `session`, or else a new one.

        An `id` that is open here already gives a further hold on it, and it keeps the options that it has.
        With `keep_running`, leaving stops nothing: it returns once all that was sent is stored, and the
        conversation stays open until its run has drained.
        """
        if session is not None and id is not None:
            raise ValueError("give a conversation an id or a session, not both")
        check_budget("budget", budget)
        _check_prompt(on_permission)

        def hold() -> Chat:
            conversation = self._find(id) or self._add(
                id, session, deps, budget, instructions, model, allow, deny, on_permission
            )
            return Chat(conversation, keep_running)

        return self._on_loop(hold)

    def unfinished(self) -> Future[list[str]]:
        """The ids of the store's conversations that have work left, whoever holds them."""

        async def listing() -> list[str]:
            return await thread_future(self._shelf.unfinished, "store")

        return spawn(self._system.loop, listing)

    def resume_all(self, prepare: Prepare | None = None) -> Future[list[Run]]:
        """Resume those that nobody is running. `prepare(id)` gives the options for `conversation`."""

        async def resume_all() -> list[Run]:
            idle = [
                key for key, each in self._by_key.items() if isinstance(key, str) and each.is_left_unfinished
            ]
            resuming = []
            for id in dict.fromkeys([*idle, *await self._list_unheld()]):
                resuming.append(asyncio.ensure_future(self._resume(id, prepare)))
                await asyncio.sleep(0)  # thousands in one turn would stall the loop
            return [run for run in await asyncio.gather(*resuming) if run]

        return spawn(self._system.loop, resume_all)

    def agents(self) -> Future[list[LiveAgent]]:
        """Every live agent of every open conversation."""

        async def gather() -> list[LiveAgent]:
            lists = [each.agents() for each in self._open if each.tree.pool.directory.of_agent]
            return [agent for each in lists for agent in await each]

        return spawn(self._system.loop, gather)

    async def _list_unheld(self) -> list[str]:
        """To the store, one that is being opened here looks as held as another replica's."""
        opening = {each.id for each in self._open if not each.transcript.loaded}
        self._listings[token := object()] = opening
        try:
            return await thread_future(lambda: self._shelf.unfinished(if_held=opening.__contains__), "store")
        finally:
            del self._listings[token]

    async def _resume(self, id: str, prepare: Prepare | None) -> Run | None:
        """One conversation that cannot be resumed holds up no other."""
        try:
            options = prepare(id) if prepare else None
            options = await options if inspect.isawaitable(options) else options
            async with self.conversation(**{**(options or {}), "id": id}) as chat:
                if (conversation := core_of(chat)).is_left_unfinished:
                    conversation.hold_until_drained(run := conversation.resume(None))
                    return run_of(run)
        except InUse:  # another replica came first
            pass
        except Exception:
            if not self._closed:
                logger.exception("The conversation {} could not be resumed", id)
        return None

    def _on_loop(self, function: Callable[[], T]) -> T:
        if self._closed:
            raise RuntimeError("this Host has been closed")
        return call_and_wait(self._system.loop, function)

    def _find(self, key: str | Session | Path | None) -> OpenConversation | None:
        conversation = None if key is None else self._by_key.get(key)
        if conversation and conversation.has_lost_claim:
            conversation.close()
        return None if conversation is None or conversation.closing else conversation

    def _add(
        self,
        key: str | Session | Path | None,
        session: SessionLike | None,
        deps: Any = None,
        budget: Budget | None = None,
        instructions: str | None = None,
        model: Model | Sequence[Model] | None = None,
        allow: Iterable[str] = (),
        deny: Iterable[str] = (),
        prompt: Prompt | None = None,
    ) -> OpenConversation:
        if self._closed:
            raise RuntimeError("this Host has been closed")
        setup, id = self._setup, key if isinstance(key, str) else None
        given, rules = self._given_rules, self._rules
        if allow or deny:
            given |= setup.settings.given_rules(allow, deny)
            rules = setup.settings.rules(given)
        backends = setup.models.own if model is None else setup.models.given(model)
        before = self._by_key.get(id) if id else None
        taken = (
            self._shelf.take(id, before.closed if before else None)
            if session is None
            else self._shelf.take_session(session)
        )
        is_users_own = id is not None or deps is not None or prompt is not None
        queue = (not is_users_own and self._one_queue) or BrokerQueue(setup.system.port)
        tree = Tree(
            setup=setup,
            transcript=taken.transcript,
            pool=Pool(setup.system, uses_bus=setup.uses_bus, max_live=setup.max_live),
            desk=Desk(queue, taken.id, taken.transcript),
            prompt=prompt or self._prompt,
            rules=rules,
            given_rules=given,
            instructions=self._instructions if instructions is None else instructions,
            backends=backends,
            budget=budget or self._budget,
            delegating=Dialect,
        )
        keeps_events = session is None and taken.durable
        conversation = OpenConversation(
            taken.id, tree, deps, durable=taken.durable, keeps_events=keeps_events, release=taken.release
        )
        key = taken.id if session is None else key
        self._open[conversation] = None
        for opening in self._listings.values():
            opening.add(taken.id)
        if key is not None:
            self._by_key[key] = conversation
        conversation.closed.add_done_callback(lambda _: self._forget(key, conversation))
        return conversation

    def _forget(self, key: str | Session | Path | None, conversation: OpenConversation) -> None:
        del self._open[conversation]
        if key is not None and self._by_key.get(key) is conversation:
            del self._by_key[key]

    def _folder_of(self, run: Run | None) -> Path:
        link = core_of(run).link if run else None
        return link.folder if isinstance(link, Assignment) else self._setup.root

    async def __aenter__(self) -> Self:
        if self._owns_system:
            await self._system.__aenter__()
        return self

    async def __aexit__(self, *_: object) -> None:
        if not self._setup.system.port.inherited:
            await self._close()

    def __enter__(self) -> Self:
        if self._owns_system:
            self._system.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        if self._setup.system.port.inherited:
            return
        try:
            if not self._system.loop.is_closed():
                asyncio.run_coroutine_threadsafe(self._close(), self._system.loop).result()
        finally:
            if self._owns_system:
                self._system.__exit__()

    async def _close(self) -> None:
        self._closed = True
        conversations = list(self._open)
        closed = [call_and_wait(each.event_loop, each.close) for each in conversations]
        try:
            if self._owns_system:
                await self._system.__aexit__()
            for each in closed:
                await each
        finally:
            for conversation in conversations:
                conversation.release()
            self._shelf.close()
            await self._setup.models.aclose()


def _check_prompt(on_permission: object) -> None:
    if on_permission is not None and not callable(on_permission):
        raise TypeError(f"on_permission must be a function, not {on_permission!r}.")
