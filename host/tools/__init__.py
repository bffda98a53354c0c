"""Tool providers, which stack in any order."""

from retinue.tools.approvals import PermissionRequest
from retinue.tools.base import Provider
from retinue.tools.functions import ToolError, Tools
from retinue.tools.policy import Policy
from retinue.tools.registry import Filtered, ToolRegistry

__all__ = ["Filtered", "PermissionRequest", "Policy", "Provider", "ToolError", "ToolRegistry", "Tools"]
