"""Retinue lets an LLM agent delegate to child agents. Its public names are listed in `__init__.pyi`."""

import lazy_loader as _lazy_loader
from loguru import logger as _logger

# Each name is imported on first use, so that a program, or `retinue --help`, pays only for what it needs.
__getattr__, __dir__, __all__ = _lazy_loader.attach_stub(__name__, __file__)

_logger.disable("retinue")
