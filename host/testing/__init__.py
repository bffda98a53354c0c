"""Scripted models and the simulator."""

from retinue.testing.scripted import Scripted
from retinue.testing.simulator.simulation import Violation, settle, simulate

__all__ = ["Scripted", "Violation", "settle", "simulate"]
