"""`Host`: agents, tools, permissions and a store, wired together."""

import asyncio
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, Literal, Self, TypeVar, get_args

from retinue.agent_loop.loop import as_messages
from retinue.agent_loop.opening import Plan
from retinue.agent_loop.settings import Compact, Limits, check_compact
from retinue.catalog import Catalog
from retinue.delegation.subagents import AgentType
from retinue.hosting.agents import wording
from retinue.hosting.agents.assignment import Assignment
from retinue.hosting.agents.models import Model, Models
from retinue.hosting.agents.project import Project
from retinue.hosting.agents.roster import Roster
from retinue.hosting.agents.tree import Setup, Terms
from retinue.hosting.conversations import everyone, running
from retinue.hosting.conversations.chat import Chat
from retinue.hosting.conversations.options import Given, check_budget, check_callback
from retinue.hosting.conversations.preparing import check_not_preparing
from retinue.hosting.conversations.registry import Prepare, Registry
from retinue.hosting.conversations.registry import SessionLike as SessionLike
from retinue.protocol import Attachment, LiveAgent, Message, Spent
from retinue.protocol.limits import check_at_least, check_prompt, check_switches
from retinue.runs.budget import Budget
from retinue.runs.gate import Gate
from retinue.runs.hooks import Hooks, as_tuple
from retinue.runs.run import Run
from retinue.settings import Settings
from retinue.stores.base import State, Store, Stored
from retinue.stores.names import escape
from retinue.system.future import Future, call_and_wait, spawn
from retinue.system.handle import core_of
from retinue.system.system import System
from retinue.system.threads import on_store_thread
from retinue.tools import Provider
from retinue.tools.approvals import PermissionHandler
from retinue.tools.sandbox import Sandbox, Shell

MAX_ROUNDS = 500

T = TypeVar("T")
_LONGEST_PAGE = 1000
_LEAST_GRACE = 0.5


class Host:
    """Runs conversations. Use it with `async with`, or with `with` where no event loop runs.

    `max_live` and `max_depth` bound each conversation's tree, and `max_requests` the model requests
    in flight across all of them. `budget` is for each run, and `child_budget` for each child.
    Without a `workspace` there are no file or shell tools, and nothing is read from `root`.

    `prepare(id)` gives a stored conversation's options whenever this host takes it up. A `worker` takes up
    whatever is due in the store, `max_active` at a time.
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
        on_permission: PermissionHandler | None = None,
        agent_models: Mapping[str, str] | None = None,
        budget: Budget | None = None,
        child_budget: Budget | None = None,
        max_live: int = 20,
        max_depth: int = 3,
        max_requests: int | None = None,
        store: Store | None = None,
        prepare: Prepare | None = None,
        worker: bool = False,
        max_active: int = 100,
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
        scripts: bool = False,
    ) -> None:
        if toolset not in (None, "full", "small"):
            raise ValueError(f'toolset must be "full" or "small", not {toolset!r}')
        if dialect not in ("agent", "task"):
            raise ValueError(f'dialect must be "agent" or "task", not {dialect!r}')
        check_switches(
            trust=trust, workspace=workspace, scripts=scripts, worker=worker, background=background
        )
        check_at_least(max_live, "max_live", 1)
        check_at_least(max_depth, "max_depth", 0)
        check_at_least(max_active, "max_active", 0)
        if max_requests is not None:
            check_at_least(max_requests, "max_requests", 1)
        folder = Path(root).resolve()
        if workspace and not folder.is_dir():
            raise ValueError(f"the root {os.fspath(root)} is not a folder")
        if tools is not None and not hasattr(tools, "tools_for_llm"):
            raise TypeError("tools must be a provider: wrap functions in Tools(...)")
        if store is not None and not hasattr(store, "post"):
            raise TypeError("store must be a store, such as retinue.stores.FileStore(folder)")
        if worker and store is None:
            raise ValueError("a worker needs a store to take its work from")
        if not (prepare is None or callable(prepare)):
            raise TypeError(
                f"prepare must be a function from a conversation's id to its options, not {prepare!r}"
            )
        check_budget("budget", budget)
        check_budget("child_budget", child_budget)
        check_callback(on_permission)
        if catalog is None:
            catalog = Catalog.default(folder) if workspace else Catalog([], builtins=False)
        settings = Settings(folder, catalog, trust=trust, workspace=workspace, file=settings_file)
        catalog = settings.catalog
        stores = [getattr(store, "folder", None)]
        shell = settings.shell(Shell.given(sandbox, pass_env))
        project = (
            Project(settings, catalog, filter(None, stores), allow_private, shell) if workspace else None
        )
        given_rules = settings.given_rules(allow, deny)
        rules = settings.rules(given_rules)
        instructions = wording.parent(workspace) if instructions is None else instructions
        check_prompt(instructions, "instructions")
        roster = Roster(catalog, agents, main_agent)
        models = Models(model, base_url, agent_models, options, prices)
        from_settings = settings.hooks(self._folder_of, roster.main.name, shell.passed)
        summaries = models.given(compact)[0] if isinstance(compact, str) else compact
        check_compact(summaries)
        self._system, self._owns_system = system or System(), system is None
        self._setup = Setup(
            terms=Terms(rules, given_rules, instructions, models.own, budget, on_permission),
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
            scripts=_script_tool() if scripts else None,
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
        self._registry = Registry(self._setup, store, prepare, max_active if worker else None)

    @property
    def catalog(self) -> Catalog:
        return self._setup.roster.catalog

    @property
    def store(self) -> Store | None:
        return self._registry.store

    @property
    def system(self) -> System:
        return self._system

    # Conversations

    def run(
        self,
        prompt: str | Sequence[Message] | None = None,
        *,
        session: SessionLike | None = None,
        attachments: Sequence[Attachment] = (),
    ) -> Run:
        """Start a conversation of one run. Its transcript is closed once the run has drained."""
        plan = Plan("new", as_messages(prompt, attachments))

        def start() -> Run:
            registry = self._registry
            conversation = registry.new(None) if session is None else registry.of_session(session, join=True)
            conversation.wishes.enter()
            try:
                run = running.start(conversation, plan)
                conversation.keep_running()
            finally:
                conversation.let_go(wrote=False)
            return run

        return self._on_loop(start)

    def conversation(
        self,
        *,
        session: SessionLike | None = None,
        id: str | None = None,
        owner: str | None = None,
        deps: Any = None,
        budget: Budget | None = None,
        instructions: str | None = None,
        model: Model | Sequence[Model] | None = None,
        allow: Iterable[str] | None = None,
        deny: Iterable[str] | None = None,
        on_permission: PermissionHandler | None = None,
        output: Any = None,
        keep_running: bool = False,
    ) -> Chat:
        """Open the conversation `id` in the host's store, or the one in `session`, or else a new one.

        The options that are given are stored with it, and replace what it had from its next step on.
        One that has an `owner` does not exist for another. With `keep_running`, leaving stops nothing, and
        returns once all that was sent is stored.
        """
        if session is not None and (id is not None or owner is not None):
            raise ValueError("give a conversation an id or a session, not both, and an owner only with an id")
        if owner is not None:
            escape(owner, "an owner")
        given = Given(
            deps=deps,
            budget=budget,
            instructions=instructions,
            model=model,
            allow=allow,
            deny=deny,
            on_permission=on_permission,
            output=output,
        )

        def hold() -> Chat:
            registry, options = self._registry, given.checked(self._setup)
            if options and id is not None:
                check_not_preparing(registry, id)
            if session is not None:
                conversation = registry.of_session(session, join=False)
            else:
                conversation = registry.new(owner) if id is None else registry.by_id(id, owner)
            chat = Chat(conversation, keep_running, options)
            conversation.give(given, options)
            return chat

        return self._on_loop(hold)

    def resume_all(self, prepare: Prepare | None = None) -> Future[list[Run]]:
        """Resume the unfinished conversations that nobody runs. `prepare(id)` gives each its options."""
        return spawn(self._system.loop, lambda: everyone.resume(self._registry, prepare))

    def suspend(self, grace: float = 0) -> Future[None]:
        """Suspend every run here, after `grace` seconds for what is in flight. A worker takes up no more."""
        check_at_least(grace, "grace", 0)
        return spawn(self._system.loop, lambda: everyone.suspend(self._registry, grace))

    # The whole store

    def unfinished(self) -> Future[list[str]]:
        """List the ids of the store's conversations that have work left, whoever holds them."""
        return spawn(self._system.loop, lambda: everyone.unfinished(self._registry))

    def agents(self) -> Future[list[LiveAgent]]:
        """List every agent that works or waits, on any host that shares the store."""
        return spawn(self._system.loop, lambda: everyone.agents(self._registry))

    def conversations(
        self,
        *,
        owner: str | None = None,
        state: State | None = None,
        after: Stored | str | None = None,
        limit: int = 100,
    ) -> Future[list[Stored]]:
        """List a page of conversations, newest first. `after` is the last one of a page, or its `cursor`."""
        if state not in (None, *get_args(State)):
            raise ValueError(f"state must be one of {', '.join(get_args(State))}, not {state!r}")
        if not (isinstance(limit, int) and 0 < limit <= _LONGEST_PAGE):
            raise ValueError(f"limit must be from 1 to {_LONGEST_PAGE}, not {limit!r}")
        return self._in_store(lambda store: everyone.page(store, owner, state, after, limit))

    def usage(self, *, owner: str | None = None, since: datetime | None = None) -> Future[Spent]:
        """Add up what was spent, also by erased conversations. `since` is rounded down to a minute."""
        if since is not None and not (isinstance(since, datetime) and since.utcoffset() is not None):
            raise ValueError(f"since must be a datetime with a zone, not {since!r}")
        return self._in_store(
            lambda store: store.usage(owner=owner, since=since.timestamp() if since else None)
        )

    def erase(self, id: str | None = None, *, owner: str | None = None) -> Future[None]:
        """Stop and remove one conversation, or all of an `owner`'s. With both, it must be that owner's."""
        if id is None and owner is None:
            raise ValueError("erase needs the id of a conversation, or an owner")
        return spawn(self._system.loop, lambda: everyone.erase(self._registry, id, owner))

    def _in_store(self, read: Callable[[Store], T]) -> Future[T]:
        async def off_the_loop() -> T:
            return await on_store_thread(lambda: read(self._registry.shared))

        return spawn(self._system.loop, off_the_loop)

    def _on_loop(self, function: Callable[[], T]) -> T:
        if self._registry.is_closed:
            raise RuntimeError("this Host has been closed")
        return call_and_wait(self._system.loop, function)

    def _folder_of(self, run: Run | None) -> Path:
        link = core_of(run).link if run else None
        return link.folder if isinstance(link, Assignment) else self._setup.root

    async def __aenter__(self) -> Self:
        if self._owns_system:
            await self._system.__aenter__()
        self._on_loop(self._registry.start)
        return self

    async def __aexit__(self, *_: object) -> None:
        if not self._setup.system.port.inherited:
            await self._close()

    def __enter__(self) -> Self:
        if self._owns_system:
            self._system.__enter__()
        self._on_loop(self._registry.start)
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
        registry, system = self._registry, self._setup.system
        if not system.port.started:
            return await self._setup.models.aclose()
        began = system.port.loop.time()
        try:
            conversations = await spawn(system.port.loop, registry.stop_runs)
            if self._owns_system:  # the wait for tools on threads has used some of its grace
                system.grace = max(system.grace - (system.port.loop.time() - began), _LEAST_GRACE)
                await self._system.__aexit__()
            await spawn(system.port.loop, lambda: registry.closed(conversations))
        finally:
            registry.release()
            await self._setup.models.aclose()


def _script_tool() -> Provider:
    from retinue.workflows.scripts import SCRIPTS  # it needs an extra

    return SCRIPTS
