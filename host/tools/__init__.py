"""Tool providers, which stack in any order."""

from retinue.tools.base import Provider
from retinue.tools.functions import ToolError, Tools
from retinue.tools.policy import PermissionRequest, Policy
from retinue.tools.registry import Filtered, ToolRegistry

__all__ = ["Filtered", "PermissionRequest", "Policy", "Provider", "ToolError", "ToolRegistry", "Tools"]
