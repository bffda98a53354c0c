"""What a model reads of the `task` tools: their declarations, refusals and results."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from retinue.actors.wording import AUTOMATED
from retinue.protocol import RunResult, ToolSpec
from retinue.protocol.text import one_line
from retinue.transcript.wording import said_nothing

_KEYS_NAMED = 20

SHUTTING_DOWN = "Not done: the system is shutting down."
RUN_OVER = "Not done: the run that made this call has ended."
WRONG_LOOP = (
    "Not done: this run and its System are on different event loops. The host must pass system= to it."
)
NO_BUS = "Background delegation needs a bus, and this run has none: waiting in the foreground instead."
ONE_FORM = (
    "Give exactly one of `answer`, `fields`, or `decline` with a `reason`. Any open question is still open."
)
NO_PARENT = "You have no parent to ask. Decide for yourself, and say what you assumed."

_TASK = (
    "Delegate a job to a child agent. The child sees only `prompt`: nothing of this conversation. So write "
    "the brief in full, with the goal, what you already know, and what to report. Calls made in one turn run "
    "side by side. If there are many long briefs, spread them over several turns rather than shorten them. "
)
_IN_FOREGROUND = (
    "The result is the child's last message. A result that starts with `STATUS: interim` is not the answer: "
    "a child has a question. Reply with task_answer, then call task_wait."
)
_IN_BACKGROUND = (
    "The call returns at once and the child works in the background. Its answer, and any question it has, "
    "arrives by itself as an automated message, so you may go on or end your turn."
)
_WAIT = "Wait for one of your agents, and get its result. You may ask again, and get the same words."
_WAIT_RARELY = (
    " Answers arrive by themselves, so use this only when you can do nothing else without this one."
)
_ANSWER = (
    "Answer the open question of one of your agents. Give `answer`, or `fields` if the question has a "
    "schema, or `decline` with a `reason`. The agent then goes on, and its result comes separately."
)
_AGENT_ID = {"type": "string", "description": "The id from the agent's earlier result."}


def task_tool(described: Mapping[str, str], background: bool) -> ToolSpec:
    listing = "\n".join(f"- {name}: {description}" for name, description in described.items())
    properties = {
        "agent-type": {"type": "string", "enum": list(described), "description": f"Who does it:\n{listing}"},
        "prompt": {"type": "string", "description": "The whole brief."},
        "label": {"type": "string", "description": "A few words that name the job."},
    }
    description = _TASK + (_IN_BACKGROUND if background else _IN_FOREGROUND)
    return ToolSpec("task", description, object_schema(properties, "agent-type", "prompt"))


def answer_tool() -> ToolSpec:
    properties = {
        "agent-id": _AGENT_ID,
        "answer": {"type": "string", "description": "Your answer, in prose."},
        "fields": {"type": "object", "description": "Your answer, if the question has a schema."},
        "decline": {"type": "boolean", "description": "True to refuse."},
        "reason": {"type": "string", "description": "Why you refuse."},
    }
    return ToolSpec("task_answer", _ANSWER, object_schema(properties, "agent-id"))


def wait_tool(background: bool) -> ToolSpec:
    description = _WAIT + (_WAIT_RARELY if background else "")
    return ToolSpec("task_wait", description, object_schema({"agent-id": _AGENT_ID}, "agent-id"))


def stop_tool() -> ToolSpec:
    description = "Stop one of your running agents, and everything that it started."
    return ToolSpec("task_stop", description, object_schema({"agent-id": _AGENT_ID}, "agent-id"))


def object_schema(properties: dict[str, Any], *required: str) -> dict[str, Any]:
    return {
        "type": "object",
        "properties": properties,
        "required": list(required),
        "additionalProperties": False,
    }


def unknown_tool(name: str) -> str:
    return f"There is no tool named {one_line(name, 80)!r}. Use one of those you were given."


def not_an_object(tool: str, problem: str) -> str:
    return (
        f"The arguments of {tool} must be one JSON object ({problem}). Nothing was done: send the call again."
    )


def unknown_keys(tool: str, keys: Sequence[str], allowed: Iterable[str]) -> str:
    named = ", ".join(f'"{one_line(key, 78)}"' for key in keys[:_KEYS_NAMED])
    more = f" and {len(keys) - _KEYS_NAMED} more" if len(keys) > _KEYS_NAMED else ""
    return (
        f"{tool} got unknown keys: {named}{more}. The allowed keys are: {', '.join(allowed)}. "
        "The call was probably cut off by the output limit. Nothing was done: send the whole call again."
    )


def bad_value(tool: str, key: str, expected: str) -> str:
    return f"{tool} needs `{key}` to be {expected}. Nothing was done: send the call again."


def unknown_type(given: str, known: Iterable[str]) -> str:
    return f"There is no agent-type {one_line(given, 80)!r}. Choose one of: {', '.join(known)}."


def internal_fault(reason: str) -> str:
    return (
        f"Delegation broke down ({reason}), and your running agents have been stopped. "
        "They may have done part of their work: check it, then delegate again."
    )


def result_text(agent_id: str, result: RunResult) -> str:
    if result.outcome == "completed":
        return result.text if result.text.strip() else said_nothing(agent_id)
    if result.reason == "unstoppable":
        return (
            f"{agent_id} was told to stop and has not, so its outcome is unknown. "
            "It may still be working: check before you repeat its job."
        )
    if result.reason == "never-started":
        return f"{agent_id} was cancelled before it started, and did nothing."
    if result.reason == "spawn-failed":
        return f"{agent_id} could not be started: {result.detail}. Do the work yourself, or try again."
    why = ": ".join(part for part in (result.reason, result.detail) if part)
    ending = "was cancelled" if result.outcome == "cancelled" else "failed"
    last = f"Its last message was:\n{result.text}" if result.text.strip() else "It had said nothing."
    return f"{agent_id} {ending}{f' ({why})' if why else ''}. {last}"


def turn_head(agent_id: str, task: str, completed: bool) -> str:
    ending = "has finished. Its answer" if completed else "has ended without finishing"
    return f'{AUTOMATED} Your agent {agent_id}, which had the task "{one_line(task, 120)}", {ending}:'


def no_answer(action: str, reason: str | None) -> str:
    what = "Your parent declined to answer" if action == "decline" else "No answer came"
    return f"{what} ({reason}). Go on as best you can, and say in your report what you assumed."
