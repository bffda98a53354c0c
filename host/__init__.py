"""Retinue lets an LLM agent delegate to child agents."""

from loguru import logger as _logger

from retinue.agents.agent_tools import AgentCall, AgentMessage, AgentTools, CallContext
from retinue.agents.chat import Chat
from retinue.agents.host import Host
from retinue.catalog import Catalog
from retinue.delegation.ask_parent import ask_parent
from retinue.delegation.subagents import AgentType, Child, SpawnSpec, Subagents
from retinue.loop.agent_loop import AgentLoop
from retinue.providers import PermissionRequest, Policy, Provider, ToolError, ToolRegistry, Tools
from retinue.runs.budget import Budget
from retinue.runs.bus import CompletionBus, OperationRefused
from retinue.runs.context import current_run, waiting
from retinue.runs.run import Run
from retinue.runtime.future import Future
from retinue.runtime.port import SystemFailure
from retinue.runtime.system import System
from retinue.transcript.reading import TranscriptError
from retinue.transcript.session import Session
from retinue.workspace import Workspace

__all__ = [
    "AgentCall",
    "AgentLoop",
    "AgentMessage",
    "AgentTools",
    "AgentType",
    "Budget",
    "CallContext",
    "Catalog",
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
