"""Connections to a provider, and what its errors mean."""
