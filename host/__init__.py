"""Retinue lets an LLM agent delegate to child agents."""

import importlib
from typing import TYPE_CHECKING

from loguru import logger as _logger

if TYPE_CHECKING:
    from retinue.agent_loop.loop import AgentLoop
    from retinue.catalog import Agent, Catalog, CatalogError
    from retinue.delegation.ask_parent import ask_parent
    from retinue.delegation.subagents import AgentType, Child, SpawnSpec, Subagents
    from retinue.hosting.agents.tools import AgentCall, AgentMessage, AgentTools, CallContext
    from retinue.hosting.conversations.chat import Chat
    from retinue.hosting.host import Host
    from retinue.protocol import Attachment
    from retinue.runs.budget import Budget
    from retinue.runs.bus import CompletionBus, OperationRefused
    from retinue.runs.context import current_run, waiting
    from retinue.runs.hooks import Deny, Hooks
    from retinue.runs.run import Run
    from retinue.runs.subscription import Subscription
    from retinue.stores.base import NotFound
    from retinue.system.future import Future
    from retinue.system.port import SystemFailure
    from retinue.system.system import System
    from retinue.tools import PermissionRequest, Policy, Provider, ToolError, ToolRegistry, Tools
    from retinue.tools.approvals import Approve
    from retinue.tools.later import Later
    from retinue.tools.sandbox import Sandbox
    from retinue.transcript.reading import TranscriptError
    from retinue.transcript.session import Session
    from retinue.workspace import Workspace

__all__ = [
    "Agent",
    "AgentCall",
    "AgentLoop",
    "AgentMessage",
    "AgentTools",
    "AgentType",
    "Approve",
    "Attachment",
    "Budget",
    "CallContext",
    "Catalog",
    "CatalogError",
    "Chat",
    "Child",
    "CompletionBus",
    "Deny",
    "Future",
    "Hooks",
    "Host",
    "Later",
    "NotFound",
    "OperationRefused",
    "PermissionRequest",
    "Policy",
    "Provider",
    "Run",
    "Sandbox",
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

# Each is imported on first use, so that a program, or `retinue --help`, pays only for what it needs.
_MODULES = {
    "hosting.agents.tools": ("AgentCall", "AgentMessage", "AgentTools", "CallContext"),
    "hosting.conversations.chat": ("Chat",),
    "hosting.host": ("Host",),
    "catalog": ("Agent", "Catalog", "CatalogError"),
    "delegation.ask_parent": ("ask_parent",),
    "delegation.subagents": ("AgentType", "Child", "SpawnSpec", "Subagents"),
    "agent_loop.loop": ("AgentLoop",),
    "tools": ("PermissionRequest", "Policy", "Provider", "ToolError", "ToolRegistry", "Tools"),
    "protocol": ("Attachment",),
    "tools.sandbox": ("Sandbox",),
    "runs.budget": ("Budget",),
    "runs.bus": ("CompletionBus", "OperationRefused"),
    "runs.context": ("current_run", "waiting"),
    "runs.hooks": ("Deny", "Hooks"),
    "runs.run": ("Run",),
    "runs.subscription": ("Subscription",),
    "system.future": ("Future",),
    "system.port": ("SystemFailure",),
    "system.system": ("System",),
    "stores.base": ("NotFound",),
    "tools.approvals": ("Approve",),
    "tools.later": ("Later",),
    "transcript.reading": ("TranscriptError",),
    "transcript.session": ("Session",),
    "workspace": ("Workspace",),
}

_logger.disable("retinue")

if not TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name: str) -> object:
        for module, names in _MODULES.items():
            if name in names:
                globals()[name] = getattr(importlib.import_module(f"retinue.{module}"), name)
                return globals()[name]
        raise AttributeError(f"module 'retinue' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
