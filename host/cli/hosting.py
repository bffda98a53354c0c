"""From the command's options to a `Host`."""

import contextlib
import dataclasses
import os
from collections.abc import AsyncIterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from retinue.backends import Anthropic, ConfigurationError, Local, OpenAI, from_spec
from retinue.catalog import Catalog
from retinue.catalog.models import ALIASES
from retinue.cli import values
from retinue.cli.options import Options
from retinue.cli.streams import UsageError, tell
from retinue.display.text import counted
from retinue.hosting.host import Host
from retinue.runs.budget import Budget
from retinue.tools import Policy, Provider, Tools
from retinue.tools.desk import Prompt

if TYPE_CHECKING:
    from retinue.integrations.mcp.elicitation import OnElicit

_PASSED_ON = ("max_live", "max_depth", "max_requests", "request_timeout", "context_window", "toolset")


class Plan:
    """Options that have been checked, before anything is started or written."""

    def __init__(self, options: Options) -> None:
        model = options.model or os.environ.get("RETINUE_MODEL", "").strip()
        if options.background and options.dialect == "agent":
            raise UsageError("--background is for the task dialect: in the agent dialect each call chooses")
        dialect = options.dialect or ("task" if options.background else "agent")
        self.options = options = dataclasses.replace(options, model=model, dialect=dialect)
        values.check_limits(options)
        self.catalog = load_catalog(options.root, options.agents_dir, options.plugin)
        try:
            Policy(Tools(), allow=options.allow or (), deny=options.deny or ())
        except ValueError as error:
            raise UsageError(f"--{error}") from None
        self._fields = values.request_options(options.option)
        self._prices = values.prices(options.price, model)
        self._agent_models = values.pairs(options.agent_model, "--agent-model ALIAS=SPEC")
        self.backend = _load_backend(model, options.base_url, self._fields, self._prices.get(model))

    def warn(self) -> None:
        if self.options.max_cost:
            for name in dict.fromkeys(each.name for each in self._usable_backends() if not each.priced):
                tell(
                    f"retinue: {name} has no known price, so --max-cost counts only the cost that "
                    f"its server reports. Give one with --price {name}=IN,OUT."
                )
        if problems := self.catalog.problems:
            tell(f"retinue: {counted(len(problems), 'problem')} with agent files: see `retinue agents`")

    def _usable_backends(self) -> list[OpenAI | Anthropic | Local]:
        """On Anthropic's own API, a call or an agent's file may choose another model."""
        if not (isinstance(self.backend, Anthropic) and self.backend.first_party):
            return [self.backend]
        declared = (self.catalog.resolve_model(agent, anthropic=True).model for agent in self.catalog.agents)
        names = [*ALIASES, *(spec.partition(":")[2] for spec in declared if spec)]
        return [self.backend, *map(self.backend.with_model, dict.fromkeys(names))]

    def host(self, on_permission: Prompt | None, tools: Provider | None) -> Host:
        options = self.options
        limits: dict[str, Any] = {
            name: value for name in _PASSED_ON if (value := getattr(options, name)) is not None
        }
        return Host(
            self.backend,
            root=options.root or ".",
            catalog=self.catalog,
            dialect=options.dialect or "agent",
            background=bool(options.background),
            tools=tools,
            allow=options.allow or (),
            deny=options.deny or (),
            on_permission=on_permission,
            agent_models=self._agent_models,
            options=self._fields,
            budget=Budget(**{cap.name: getattr(options, cap.name) for cap in dataclasses.fields(Budget)}),
            **limits,
        )


@contextlib.asynccontextmanager
async def mcp_tools(config: Path | None, on_elicit: "OnElicit | None") -> AsyncIterator[Provider | None]:
    """The servers that the user named, for as long as the block lasts."""
    if config is None:
        yield None
        return
    from retinue.integrations.mcp import McpTools

    async with contextlib.AsyncExitStack() as stack:
        try:
            tools = await stack.enter_async_context(
                McpTools.from_config(config, on_elicit=on_elicit, on_left_out=_tell_left_out)
            )
        except ValueError as error:
            raise UsageError(f"--mcp-config: {error}") from None
        except OSError as error:
            raise UsageError(f"--mcp-config: cannot read {config}: {error.strerror}") from None
        yield tools


def _tell_left_out(why: str) -> None:
    tell(f"retinue: left out: {why}")


def _load_backend(
    model: str, base_url: str | None, fields: dict[str, Any], price: tuple[float, ...] | None
) -> OpenAI | Anthropic | Local:
    if not model:
        raise UsageError(
            "no model: pass --model or set RETINUE_MODEL, to openai:NAME, anthropic:NAME or ollama:NAME"
        )
    try:
        return from_spec(model, base_url=base_url, options=fields, price=price)
    except ConfigurationError as error:
        raise UsageError(str(error)) from None


def load_catalog(root: Path | None, folders: list[Path] | None, plugins: list[Path] | None) -> Catalog:
    if root and not os.path.isdir(root):
        raise UsageError(f"the root {root} is not a folder: pass another as --root")
    if not (folders or plugins):
        return Catalog.default(root or ".")
    for folder in folders or ():
        if not os.path.exists(os.path.expanduser(folder)):
            tell(f"retinue: --agents-dir {folder} does not exist")
    return Catalog(folders or (), plugins=plugins or ())
