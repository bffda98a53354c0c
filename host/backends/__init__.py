"""Models. A provider's SDK is imported when a backend first sends a request."""

from retinue.backends.anthropic import Anthropic
from retinue.backends.base import Backend, BackendError
from retinue.backends.local.backend import Local
from retinue.backends.openai.backend import OpenAI
from retinue.backends.settings import ConfigurationError
from retinue.backends.spec import from_spec

__all__ = ["Anthropic", "Backend", "BackendError", "ConfigurationError", "Local", "OpenAI", "from_spec"]
