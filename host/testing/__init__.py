"""Scripted models, the simulator, and the tests that a store must pass."""

from retinue.testing.conformance import StoreConformance
from retinue.testing.scripted import Scripted
from retinue.testing.simulator.crashing import simulate
from retinue.testing.simulator.exploration import Exploration, explore
from retinue.testing.simulator.fleet import simulate_fleet
from retinue.testing.simulator.loop import any_moment, settle
from retinue.testing.simulator.trace import Trace, Violation

__all__ = [
    "Exploration",
    "Scripted",
    "StoreConformance",
    "Trace",
    "Violation",
    "any_moment",
    "explore",
    "settle",
    "simulate",
    "simulate_fleet",
]
