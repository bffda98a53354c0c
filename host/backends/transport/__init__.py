"""Connections to a provider."""
