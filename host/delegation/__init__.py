"""Delegation: the `task` tools, and the host side of each child's life."""
