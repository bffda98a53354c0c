"""File and shell tools confined to a folder, and git worktrees to confine them to."""

from retinue.workspace.checkout import Worktree
from retinue.workspace.git import WorktreeError
from retinue.workspace.workspace import Workspace
from retinue.workspace.worktrees import create_worktree, release_worktree, reopen_worktree

__all__ = ["Workspace", "Worktree", "WorktreeError", "create_worktree", "release_worktree", "reopen_worktree"]
