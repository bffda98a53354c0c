"""Tools that work on a project's files, and git worktrees."""
