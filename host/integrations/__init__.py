"""Adapters to other systems. Import each by its own name."""
