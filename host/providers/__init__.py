"""Tool providers, which stack in any order."""
