"""Tool providers, which stack in any order."""

from retinue.providers.base import Provider
from retinue.providers.policy import PermissionRequest, Policy
from retinue.providers.registry import Filtered, ToolRegistry
from retinue.providers.tools import ToolError, Tools

__all__ = ["Filtered", "PermissionRequest", "Policy", "Provider", "ToolError", "ToolRegistry", "Tools"]
