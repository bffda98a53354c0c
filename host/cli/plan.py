"""From the command's options to a `Host`."""

import contextlib
import dataclasses
import os
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from retinue.backends import Backend, ConfigurationError, from_spec
from retinue.catalog import Catalog, CatalogError
from retinue.catalog.commands import read_command
from retinue.catalog.models import choose_model
from retinue.catalog.skills import Skill, narrow_run
from retinue.cli import values
from retinue.cli.options import HOST, Options
from retinue.cli.streams import UsageError, warn
from retinue.display.text import counted
from retinue.hosting.agents.models import Models, is_anthropics_own
from retinue.hosting.host import Host
from retinue.mcp_client.client import McpTools
from retinue.mcp_client.config import read_servers
from retinue.mcp_client.elicitation import OnElicit
from retinue.runs.budget import Budget
from retinue.runs.hooks import Hooks
from retinue.settings import Settings
from retinue.stores import Store
from retinue.tools import Policy, Provider, Tools
from retinue.tools.approvals import PermissionHandler


@contextlib.contextmanager
def as_bad_usage(prefix: str = "") -> Iterator[None]:
    try:
        yield
    except (ValueError, ImportError, CatalogError, ConfigurationError) as error:
        raise UsageError(f"{prefix}{error}") from None


class Plan:
    """Checks the options, before anything is started or written.

    `agrees` puts the project's request for trust to a person, if there is one.
    """

    def __init__(self, options: Options, agrees: Callable[[str], bool] | None = None) -> None:
        if options.background and options.dialect == "agent":
            raise UsageError("--background is for the task dialect: in the agent dialect each call chooses")
        dialect = options.dialect or ("task" if options.background else "agent")
        values.check_numbers(options)
        self.root = options.root or Path()
        self._files, self._trust = load_catalog(options), bool(options.trust)
        with as_bad_usage("--"):
            Policy(Tools(), allow=options.allow or (), deny=options.deny or ())
        self.settings = load_settings(options, self._files)
        if agrees and (question := self.settings.question()) and agrees(question):
            try:  # so that the host trusts the project only if it is still what was shown
                self.settings.remember_trust()
            except OSError as error:
                self._trust = True
                warn(f"Your trust holds for this run only, as it could not be stored: {error}")
        self.catalog = self.settings.catalog
        self._commands: list[Skill] = []
        model = chosen_model(options, self.settings)
        self.options = options = dataclasses.replace(options, model=model, dialect=dialect)
        if not model:
            raise UsageError(
                "no model: pass --model or set RETINUE_MODEL, to openai:NAME, anthropic:NAME, "
                "ollama:NAME or local:REPO"
            )
        self._fields = values.request_options(options.option)
        self._prices = values.prices(options.price, model)
        self._agent_models = values.agent_models(options.agent_model)
        with as_bad_usage():
            self.backend = from_spec(
                model, base_url=options.base_url, options=self._fields, price=self._prices.get(model)
            )
            self._usable = {model: self.backend, **self._backends_of_agents()}
        self._named_servers = _read_servers(options.mcp_config) if options.mcp_config else {}

    def _backends_of_agents(self) -> dict[str, Backend]:
        """Gives, by spec, the backends that a call or an agent's file may choose."""
        models = Models(self.backend, None, self._agent_models, self._fields, self._prices)
        anthropic = is_anthropics_own(self.backend)
        backends = {}
        for name in dict.fromkeys((*models.aliases, *(agent.model for agent in self.catalog.agents))):
            if spec := choose_model(name, anthropic=anthropic, agent_models=self._agent_models).model:
                backends[spec] = models.given(spec)[0]
            elif (mapped := self._agent_models.get(name or "", "inherit")) != "inherit":
                raise UsageError(f"--agent-model {name}={mapped} needs a whole spec, such as openai:{mapped}")
        return backends

    def warn(self) -> None:
        for spec, backend in self._usable.items() if self.options.max_cost else ():
            if not getattr(backend, "priced", False):
                warn(
                    f"{spec} has no known price, so --max-cost stops the run unless "
                    f"its server reports the cost. Give one with --price {spec}=IN,OUT."
                )
        if problems := self.catalog.problems:
            warn(f"{counted(len(problems), 'problem')} with agent files: see `retinue agents`")

    def expand(self, prompt: str) -> str:
        """Gives the text of the command that a prompt such as `/review 12` names, or else the prompt."""
        with as_bad_usage():
            command = read_command(prompt, self.catalog.skill_sources, self.catalog.bind)
        if command and command.denies:
            self._commands.append(command)
        return command.text if command else prompt

    async def _narrow(self, prompt: str) -> None:
        """Lets a command's `disallowed-tools` bind the run that reads it."""
        for command in self._commands:
            if prompt.startswith(command.text):
                narrow_run(command.denies)

    def host(
        self, on_permission: PermissionHandler | None, tools: Provider | None, store: Store | None
    ) -> Host:
        options = self.options
        with as_bad_usage():
            return Host(
                self.backend,
                root=self.root,
                catalog=self._files,
                tools=tools,
                store=store,
                trust=self._trust,
                settings_file=options.settings,
                hooks=Hooks(before_prompt=self._narrow),
                sandbox=not options.no_sandbox,
                on_permission=on_permission,
                main_agent=options.agent,
                agent_models=self._agent_models,
                options=self._fields,
                prices=self._prices,
                budget=Budget(**{cap.name: getattr(options, cap.name) for cap in dataclasses.fields(Budget)}),
                **options.given(HOST),
            )

    @contextlib.asynccontextmanager
    async def mcp_tools(self, on_elicit: OnElicit | None) -> AsyncIterator[Provider | None]:
        """Starts the servers of the plugins and the trusted project, and those that the user named."""
        project = self.settings.project
        servers = {name: _run_in(project, entry) for name, entry in self.settings.mcp_servers().items()}
        if not (servers := {**servers, **self._named_servers}):
            yield None
            return
        tools = McpTools(servers, on_elicit=on_elicit, on_left_out=lambda why: warn(f"left out: {why}"))
        async with tools:
            yield tools


def _run_in(project: Path, server: Any) -> Any:
    """Runs a project's server from the project's top, wherever the command was started."""
    if isinstance(server, dict) and isinstance(folder := server.get("cwd", ""), str) and "${" not in folder:
        return {**server, "cwd": str(project / folder)}
    return server


def _read_servers(config: Path) -> Mapping[str, Any]:
    try:
        with as_bad_usage(f"--mcp-config: {config}: "):
            return read_servers(config)
    except OSError as error:
        raise UsageError(f"--mcp-config: cannot read {config}: {error.strerror}") from None


def load_settings(options: Options, catalog: Catalog) -> Settings:
    with as_bad_usage():
        return Settings(options.root or ".", catalog, trust=bool(options.trust), file=options.settings)


def chosen_model(options: Options, settings: Settings) -> str:
    return options.model or os.environ.get("RETINUE_MODEL", "").strip() or settings.model


def load_catalog(options: Options) -> Catalog:
    if options.root and not os.path.isdir(options.root):
        raise UsageError(f"the root {options.root} is not a folder: pass another as --root")
    added, bind = options.add_plugin or [], values.pairs(options.bind, "--bind NAME=TOOL")
    if not (options.agents_dir or options.plugin):
        return Catalog.default(options.root or ".", plugins=added, bind=bind)
    for folder in options.agents_dir or ():
        if not os.path.exists(os.path.expanduser(folder)):
            warn(f"--agents-dir {folder} does not exist")
    return Catalog(options.agents_dir or (), plugins=[*(options.plugin or ()), *added], bind=bind)
