"""What a model is told about the work that a crash or a cancel cut short."""

import html

from retinue.actors.wording import AUTOMATED
from retinue.protocol import Deliverable

ELIDED = "[This result was removed to make room.]"
OUTCOME_UNKNOWN = (
    "The run was interrupted while this call may have been running, so its outcome is unknown. "
    "It has not been repeated: check what it did before you call it again."
)


def interrupted(agent_id: str, has_transcript: bool) -> str:
    then = (
        "Its transcript is kept: if you have send_message, use it to let the agent go on. Otherwise delegate"
        if has_transcript
        else "Delegate"
    )
    return (
        f"{agent_id} was interrupted before it finished, and may have done part of its work. "
        f"{then} again what is still needed."
    )


def stopped(agent_id: str, last_words: str = "") -> str:
    last = f" Its last message was:\n{last_words}" if last_words.strip() else ""
    return f"{agent_id} was cancelled before it finished, and may have done part of its work.{last}"


def said_nothing(agent_id: str) -> str:
    return f"{agent_id} finished but said nothing. Check its work, or delegate again and ask for a report."


def worktree_kept(path: str, branch: str) -> str:
    return f"Its worktree is kept at {path} on the branch {branch}"


def earlier_result(agent_id: str, task: str, text: str, escape: bool) -> Deliverable:
    """`escape` is for a parent that also reads markup, which the child's text must not pass for."""
    head = f"{AUTOMATED} News of your agent {agent_id} ({task}):"
    return Deliverable("subagent", head, html.escape(text, quote=False) if escape else text)


def not_accepted(agent_id: str, why: str) -> str:
    return f"{agent_id} failed ({why}). Delegate again what is still needed."
