"""What a model reads in the `agent` dialect, and the instructions that a `Host` gives its agents."""

import functools
from collections.abc import Iterable, Sequence
from html import escape
from pathlib import Path

from retinue.actors.wording import AUTOMATED
from retinue.catalog import DEFAULT_AGENT, Agent, Catalog, Skill
from retinue.delegation.wording import object_schema
from retinue.protocol import RunResult, ToolSpec
from retinue.protocol.text import one_line
from retinue.transcript.wording import worktree_kept
from retinue.workspace import Worktree

MODELS = ("sonnet", "opus", "haiku")
_LISTING_SIZE = 24_000  # characters for all descriptions together, as far as the shortest allows
_SHORTEST, _LONGEST = 60, 1_000

PARENT = (
    "You work on a project for the user, with tools and with agents that you can delegate to. Do small "
    "things yourself. Delegate work that is large or separate, several jobs at once if they are independent. "
    "The user does not see what agents report, so your last message must hold the whole answer."
)
_CHILD = (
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


def short_descriptions(catalog: Catalog) -> dict[str, str]:
    return {agent.name: one_line(agent.description, _share(catalog)) for agent in catalog.agents}


def _share(catalog: Catalog) -> int:
    return max(_SHORTEST, min(_LONGEST, _LISTING_SIZE // max(1, len(catalog.agents))))


@functools.lru_cache(maxsize=8)
def agent_tool(catalog: Catalog, can_send: bool, has_bus: bool) -> ToolSpec:
    described = short_descriptions(catalog)
    listing = "\n".join(
        f"- {agent.name}: {described[agent.name]} (Tools: {one_line(_tools(agent), _share(catalog))})"
        for agent in catalog.agents
    )
    parts = [f"Delegate a job to an agent. These are the agents:\n{listing}", _WHEN]
    parts += [_WITH_BUS if has_bus else _WITHOUT_BUS, *([_CONTINUING] if can_send else []), _ISOLATION]
    properties = {
        "description": {"type": "string", "description": "A few words that name the job."},
        "prompt": {"type": "string", "description": "The whole brief."},
        "subagent_type": {"type": "string", "description": f"An agent's name; by default {DEFAULT_AGENT}."},
        "model": {"type": "string", "enum": list(MODELS), "description": "Overrides the agent's own."},
        "run_in_background": {"type": "boolean"},
        "name": {"type": "string", "description": "A name to reach the agent by later."},
        "isolation": {"type": "string", "enum": ["worktree"]},
    }
    return ToolSpec("agent", "\n\n".join(parts), object_schema(properties, "description", "prompt"))


def send_tool(has_bus: bool) -> ToolSpec:
    properties = {
        "to": {"type": "string", "description": "The agent's id, or the name that you gave it."},
        "message": {"type": "string"},
        "summary": {"type": "string", "description": "A few words that name the message."},
    }
    then = "its end arrives by itself." if has_bus else "call task_wait for its result."
    return ToolSpec("send_message", _SEND + then, object_schema(properties, "to", "message"))


def _tools(agent: Agent) -> str:
    if agent.tools is None:
        return f"All tools except {', '.join(agent.disallowed)}" if agent.disallowed else "*"
    return ", ".join(tool for tool in agent.tools if tool not in agent.disallowed) or "none"


def instructions(body: str, is_child: bool, root: Path, memory: str) -> str:
    parts = [body, _CHILD if is_child else "", f"Your working folder is {root}."]
    parts.append(f"The project's own notes:\n\n{memory}" if memory else "")
    return "\n\n".join(part for part in parts if part)


def with_skills(skills: Sequence[Skill], prompt: str) -> str:
    return "\n\n".join(
        [*(f"The skill {skill.name}:\n\n{skill.text}" for skill in skills), f"Your task:\n\n{prompt}"]
    )


def from_parent(message: str) -> str:
    return f"A message from the agent that gave you this job:\n\n{message}"


def unknown_type(given: str, known: Iterable[str]) -> str:
    return f"There is no subagent_type {one_line(given, 80)!r}. Choose one of: {', '.join(known)}."


def callback_failed(tool: str, fault: str) -> str:
    return f"{tool} failed: {fault}"


def bad_isolation(agent: Agent) -> str:
    return f"the file of {agent.name} asks for isolation {agent.isolation!r}, and only `worktree` exists"


def no_repository(root: Path) -> str:
    return f"a worktree needs a git repository, and {root} is not in one"


def still_working(agent_id: str) -> str:
    return f"the last run of {agent_id} has not stopped yet"


def no_history(agent_id: str) -> str:
    return f"the transcript of {agent_id} is gone or empty, so it needs its whole brief from a new call"


def orphaned_worktree(agent_id: str, worktree: Worktree) -> str:
    kept = worktree_kept(worktree.path, worktree.branch)
    return f"{AUTOMATED} {agent_id} was stopped with an earlier run. {kept}"


def unknown_recipient(to: str) -> str:
    return (
        f"You have no agent with the id or name {one_line(to, 80)!r}. "
        "Use an agentId from one of your own results, or start an agent."
    )


def one_shot(agent_id: str) -> str:
    return f"{agent_id} is a one-shot agent, and takes no messages. Start a new one with the whole brief."


def definition_gone(agent_id: str, agent_type: str) -> str:
    return f"{agent_id} cannot go on: there is no longer an agent of the type {agent_type!r}. Start another."


def delivered(agent_id: str) -> str:
    return f"{agent_id} is still running, and reads your message before its next step."


def report(text: str, agent_id: str | None, result: RunResult, kept: Worktree | None) -> str:
    lines = [f"agentId: {agent_id} (send_message continues it)"] if agent_id else []
    if kept:
        lines.append(worktree_kept(kept.path, kept.branch))
    return "\n".join([text, "", *lines, _usage(result)])


def notification(
    text: str, agent_id: str, call_id: str, label: str, result: RunResult, kept: Worktree | None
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
    tail = ["</result>", _usage(result), *worktree, "</task-notification>"]
    return "\n".join(head), escape(text, quote=False), "\n".join(tail)


def _element(name: str, text: str) -> str:
    return f"<{name}>{escape(text, quote=False)}</{name}>"


def _usage(result: RunResult) -> str:
    tokens = result.spent.total_tokens if result.spent else None
    return (
        f"<usage>total_tokens: {'unknown' if tokens is None else tokens}\n"
        f"tool_uses: {result.tool_uses}\nduration_ms: {round(result.seconds * 1000)}</usage>"
    )
