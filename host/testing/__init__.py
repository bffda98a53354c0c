"""Scripted models and the simulator."""
