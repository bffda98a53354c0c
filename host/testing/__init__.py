"""Scripted models and the simulator."""

from retinue.testing.scripted import Scripted

__all__ = ["Scripted"]
