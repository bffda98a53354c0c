"""What a model reads in the `agent` dialect, and the instructions that a `Host` gives its agents."""

from collections.abc import Sequence
from html import escape

from retinue.actors.wording import AUTOMATED
from retinue.catalog import Skill
from retinue.protocol import RunResult
from retinue.protocol.text import one_line
from retinue.workspace import Worktree

_PARENT = (
    "You work {where}for the user, with tools and with agents that you can delegate to. Do small "
    "things yourself. Delegate work that is large or separate, several jobs at once if they are independent. "
    "The user does not see what agents report, so your last message must hold the whole answer."
)
ALONE = "You work for the user. Your last message must hold the whole answer."
CHILD = (
    "Another agent gave you this job. Only your last message is delivered to it, so put your whole report "
    "there. If you cannot go on without a decision from it, use ask_parent."
)
_WHEN = (
    "Do not delegate what takes you a call or two, such as reading a known file or one search, nor work that "
    "needs this conversation: an agent sees only its `prompt`, so write that in full. Its last message comes "
    "to you, not to the user.\n\n"
    "Several calls in one turn run side by side. A result that starts with `STATUS: interim` means that an "
    "agent has a question."
)
_WITH_BUS = (
    "With `run_in_background` the call returns at once, and the agent's end arrives by itself as a "
    "<task-notification>. Go on with other work or end your turn; do not poll."
)
_WITHOUT_BUS = (
    "With `run_in_background` the call returns at once. Nothing arrives by itself: call task_wait for the "
    "result, task_answer for a question, and task_stop to stop the agent."
)
_CONTINUING = "To go on with an agent that knows the context already, use send_message with its id or `name`."
_ISOLATION = (
    'With `isolation: "worktree"` the agent works in its own git worktree, made from your last commit. If it '
    "changes anything, the result names the path and the branch."
)
_SEND = (
    "Send a message to one of your agents. A running one reads it before its next step, and one waiting on a "
    "question takes it as the answer. A finished one goes on in the background, with all that it knew; "
)
FORK = "A copy of you that has this whole conversation, so its prompt need only name its part of the job."
FORKED_RESULT = "The result of this call goes to the agent that you are a copy of."
GIT_NOT_TRUSTED = (
    "a checkout would run a program that the git folder names, so the user must first trust the project"
)
FORK_MAY_NOT = "Not started: you are a fork, and cannot start this agent. Do the work yourself."
FORKED = "You are now a fork of the agent above. Do only this job, and then report:\n\n"
FROM_PARENT = "A message from the agent that gave you this job:\n\n"

# Each of these takes an agent's id or name first.
DELIVERED = "{} is still running, and reads your message before its next step."
UNKNOWN_RECIPIENT = (
    "You have no agent with the id or name {!r}. "
    "Use an agentId from one of your own results, or start an agent."
)
ONE_SHOT = "{} is a one-shot agent, and takes no messages. Start a new one with the whole brief."
TYPE_GONE = "{} cannot go on: there is no longer an agent of the type {!r}. Start another."
NO_HISTORY = "the transcript of {} is gone or empty, so it needs its whole brief from a new call"
ORPHANED_WORKTREE = AUTOMATED + " {} was stopped with an earlier run. {}"
HAD_NO_TOOLS = "Note: {} had no tools, because its file allows none that exist here. It could check nothing."


def parent(has_workspace: bool) -> str:
    return _PARENT.format(where="on a project " if has_workspace else "")


def agent_tool(listing: str, can_send: bool, has_bus: bool, can_isolate: bool) -> str:
    parts = [f"Delegate a job to an agent. These are the agents:\n{listing}", _WHEN]
    parts.append(_WITH_BUS if has_bus else _WITHOUT_BUS)
    if can_send:
        parts.append(_CONTINUING)
    if can_isolate:
        parts.append(_ISOLATION)
    return "\n\n".join(parts)


def send_tool(has_bus: bool) -> str:
    return _SEND + ("its end arrives by itself." if has_bus else "call task_wait for its result.")


def no_such_agent(key: str, given: str, nearest: str) -> str:
    return f"There is no {key} {one_line(given, 80)!r}. Choose one of:\n{nearest}"


def skill(loaded: Skill) -> str:
    return f"The skill {loaded.name}:\n\n{loaded.text}"


def agent_line(agent_id: str) -> str:
    return f"agentId: {agent_id} (send_message continues it)"


def report(text: str, agent_id: str | None, result: RunResult, remarks: Sequence[str]) -> str:
    lines = [agent_line(agent_id)] if agent_id else []
    return "\n".join([text, "", *lines, *remarks, _usage(result)])


def notification(
    text: str,
    agent_id: str,
    call_id: str,
    label: str,
    result: RunResult,
    kept: Worktree | None,
    remarks: Sequence[str],
) -> tuple[str, str, str]:
    stopped = result.outcome == "cancelled" or result.reason == "unstoppable"
    status = "killed" if stopped else result.outcome
    summary = f'{AUTOMATED} Your agent {agent_id}, which had the task "{one_line(label, 120)}": {status}.'
    fields = {"task-id": agent_id, "tool-use-id": call_id, "status": status, "summary": summary}
    head = ["<task-notification>", *(_element(name, value) for name, value in fields.items()), "<result>"]
    worktree = (
        [f"<worktree>{_element('path', kept.path)}{_element('branch', kept.branch)}</worktree>"]
        if kept
        else []
    )
    tail = [
        "</result>",
        _usage(result),
        *worktree,
        *(_element("note", remark) for remark in remarks),
        "</task-notification>",
    ]
    return "\n".join(head), escape(text, quote=False), "\n".join(tail)


def _element(name: str, text: str) -> str:
    return f"<{name}>{escape(text, quote=False)}</{name}>"


def _usage(result: RunResult) -> str:
    tokens = result.spent.total_tokens if result.spent else None
    return (
        f"<usage>total_tokens: {'unknown' if tokens is None else tokens}\n"
        f"tool_uses: {result.tool_uses}\nduration_ms: {round(result.seconds * 1000)}</usage>"
    )
