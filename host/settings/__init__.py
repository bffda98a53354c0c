"""The user's and the project's settings: permission rules, command hooks, and trust."""

from retinue.settings.files import SettingsError
from retinue.settings.settings import Settings

__all__ = ["Settings", "SettingsError"]
