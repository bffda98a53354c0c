"""Showing a tree of agents to a person."""
