"""Retinue lets an LLM agent delegate to child agents."""
