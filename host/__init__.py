"""Retinue lets an LLM agent delegate to child agents."""

import importlib
from typing import TYPE_CHECKING

from loguru import logger as _logger

from retinue.delegation.ask_parent import ask_parent
from retinue.delegation.subagents import AgentType, Child, SpawnSpec, Subagents
from retinue.loop.agent_loop import AgentLoop
from retinue.providers import PermissionRequest, Policy, Provider, ToolError, ToolRegistry, Tools
from retinue.runs.budget import Budget
from retinue.runs.bus import CompletionBus, OperationRefused
from retinue.runs.context import current_run, waiting
from retinue.runs.run import Run
from retinue.runs.subscription import Subscription
from retinue.runtime.future import Future
from retinue.runtime.port import SystemFailure
from retinue.runtime.system import System
from retinue.transcript.reading import TranscriptError
from retinue.transcript.session import Session

if TYPE_CHECKING:
    from retinue.agents.agent_tools import AgentCall, AgentMessage, AgentTools, CallContext
    from retinue.agents.chat import Chat
    from retinue.agents.host import Host
    from retinue.catalog import Agent, Catalog, CatalogError
    from retinue.workspace import Workspace

__all__ = [
    "Agent",
    "AgentCall",
    "AgentLoop",
    "AgentMessage",
    "AgentTools",
    "AgentType",
    "Budget",
    "CallContext",
    "Catalog",
    "CatalogError",
    "Chat",
    "Child",
    "CompletionBus",
    "Future",
    "Host",
    "OperationRefused",
    "PermissionRequest",
    "Policy",
    "Provider",
    "Run",
    "Session",
    "SpawnSpec",
    "Subagents",
    "Subscription",
    "System",
    "SystemFailure",
    "ToolError",
    "ToolRegistry",
    "Tools",
    "TranscriptError",
    "Workspace",
    "ask_parent",
    "current_run",
    "waiting",
]

_logger.disable("retinue")

# A program that brings its own agents and tools never pays for importing these.
_ON_FIRST_USE = {
    **dict.fromkeys(("AgentCall", "AgentMessage", "AgentTools", "CallContext"), "retinue.agents.agent_tools"),
    **dict.fromkeys(("Agent", "Catalog", "CatalogError"), "retinue.catalog"),
    "Chat": "retinue.agents.chat",
    "Host": "retinue.agents.host",
    "Workspace": "retinue.workspace",
}

if not TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name: str) -> object:
        if name not in _ON_FIRST_USE:
            raise AttributeError(f"module 'retinue' has no attribute {name!r}")
        return getattr(importlib.import_module(_ON_FIRST_USE[name]), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
