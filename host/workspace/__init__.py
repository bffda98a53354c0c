"""File and shell tools confined to a folder, and git worktrees to confine them to."""

from retinue.workspace.git import Worktree, WorktreeError
from retinue.workspace.workspace import Workspace
from retinue.workspace.worktrees import plan_worktree, release_worktree, reopen_worktree

__all__ = ["Workspace", "Worktree", "WorktreeError", "plan_worktree", "release_worktree", "reopen_worktree"]
