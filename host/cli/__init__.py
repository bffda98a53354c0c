"""The `retinue` command."""

from retinue.cli.app import main

__all__ = ["main"]
