"""What an isolated agent and its caller read about a worktree."""

import os
import shlex
from collections.abc import Sequence

from retinue.protocol.text import one_line
from retinue.transcript.wording import worktree_kept
from retinue.workspace.git import Worktree

_MOST_PATHS = 30

UNRESOLVED = "it has a conflict that is not resolved"


def in_worktree(worktree: Worktree) -> str:
    return (
        f"You work in a git worktree of your own, at {worktree.path}, on the branch {worktree.branch}. "
        "It was made from your caller's last commit, so it lacks uncommitted and ignored files, and you may "
        "have to install dependencies. A path in your task that points into your caller's checkout means the "
        "same file in yours. Change and test only yours, and stay on this branch. What you leave is "
        "committed for you, except ignored files, and your caller decides whether to merge it."
    )


def commit_message(worktree: Worktree) -> str:
    return f"Work of the agent {os.path.basename(worktree.path)}"


def handed_over(
    worktree: Worktree, merge: Sequence[str], changes: Sequence[str], left_out: Sequence[str]
) -> str:
    lines = [worktree_kept(worktree.path, worktree.branch)]
    if merge:
        lines += [
            "Its work is committed there, and is not yet in your checkout.",
            f"Changed: {_some(changes) or 'no file'}.",
            "To bring it over, run in your working folder:",
            "  " + " && ".join(f"git merge --no-edit {name}" for name in merge),
        ]
    else:
        lines.append("It has no commit to merge.")
    if left_out:
        lines.append(
            f"In no commit, so copy what you need before you remove the worktree: {_some(left_out)}."
        )
    elif merge == [worktree.branch]:
        lines += [
            "After the merge, this cleans up. A sandbox cannot run it, so you may leave it to the user:",
            f"  git worktree remove {shlex.quote(worktree.path)} && git branch -d {worktree.branch}",
        ]
    return "\n".join(lines)


def not_handed_over(worktree: Worktree, cause: str) -> str:
    kept = worktree_kept(worktree.path, worktree.branch)
    return f"{kept}\nMerging that branch may miss some of its work, so look there first: {cause}"


def _some(paths: Sequence[str]) -> str:
    shown = [one_line(os.fsencode(path).decode(errors="replace"), 200) for path in paths[:_MOST_PATHS]]
    more = len(paths) - len(shown)
    return ", ".join(shown) + (f" and {more:,} more" if more else "")
