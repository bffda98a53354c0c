"""What a model reads of the `task` tools: their declarations, refusals and results."""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from retinue.actors.wording import AUTOMATED
from retinue.protocol import RunResult
from retinue.protocol.names import TASK_ANSWER
from retinue.protocol.text import one_line
from retinue.transcript.wording import said_nothing, stopped

_KEYS_NAMED = 20
_LIKE_A_KEY = re.compile(r"[\w.-]{1,40}")

SHUTTING_DOWN = "Not done: the system is shutting down."
RUN_OVER = "Not done: the run that made this call has ended."
WRONG_LOOP = (
    "Not done: this run and its System are on different event loops. The host must pass system= to it."
)
NO_BUS = "Background delegation needs a bus, and this run has none: waiting in the foreground instead."
ONE_FORM = "Give exactly one of `answer`, `fields`, or `decline`. Any open question is still open."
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
ANSWER = (
    "Answer the open question of one of your agents. Give `answer`, or `fields` if the question has a "
    "schema, or `decline`. The agent then goes on, and its result comes separately."
)
STOP = "Stop one of your running agents, and everything that it started."
AGENT_ID = "The id from the agent's earlier result."
BRIEF = "The whole brief. An attachment that it names goes with it."
LABEL = "A few words that name the job."
PROSE = "Your answer, in prose."
FIELDS = "Your answer, if the question has a schema."
DECLINE = "True to refuse."
REASON = "Why you refuse."


def task(background: bool) -> str:
    return _TASK + (_IN_BACKGROUND if background else _IN_FOREGROUND)


def who_does_it(listing: str) -> str:
    return f"Who does it:\n{listing}"


def wait(background: bool) -> str:
    return _WAIT + (_WAIT_RARELY if background else "")


def unknown_tool(name: str) -> str:
    return f"There is no tool named {one_line(name, 80)!r}. Use one of those you were given."


def not_an_object(tool: str, problem: str) -> str:
    return (
        f"The arguments of {tool} must be one JSON object ({problem}). Nothing was done: send the call again."
    )


def unknown_keys(tool: str, keys: Collection[str], allowed: Iterable[str]) -> str:
    named = ", ".join(f'"{one_line(key, 78)}"' for key in sorted(keys)[:_KEYS_NAMED])
    more = f" and {len(keys) - _KEYS_NAMED} more" if len(keys) > _KEYS_NAMED else ""
    # A server that mends JSON which was cut off turns the rest of a sentence into a key.
    cut_off = (
        "" if all(map(_LIKE_A_KEY.fullmatch, keys)) else "The call was probably cut off by the output limit. "
    )
    waiting = ", and the agent is still waiting" if tool == TASK_ANSWER else ""
    return (
        f"{tool} got unknown keys: {named}{more}. The allowed keys are: {', '.join(allowed)}. "
        f"{cut_off}Nothing was done{waiting}: send the whole call again."
    )


def bad_value(tool: str, key: str, schema: Mapping[str, Any]) -> str:
    kinds = {"string": "text that is not blank", "boolean": "true or false", "object": "a JSON object"}
    expected = f"one of {', '.join(schema['enum'])}" if "enum" in schema else kinds[schema["type"]]
    return f"{tool} needs `{key}` to be {expected}. Nothing was done: send the call again."


def too_many_agents(limit: int) -> str:
    return f"Not started: this run may start {limit} agents, and has. Do the rest of the work yourself."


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
    if result.reason == "interrupted":
        return stopped(agent_id)
    if result.reason == "spawn-failed":
        return f"{agent_id} could not be started: {result.detail}. Do the work yourself, or try again."
    why = ": ".join(part for part in (result.reason, result.detail) if part)
    ending = "was cancelled" if result.outcome == "cancelled" else "failed"
    last = f"Its last message was:\n{result.text}" if result.text.strip() else "It had said nothing."
    return f"{agent_id} {ending}{f' ({why})' if why else ''}. {last}"


def turn_head(agent_id: str, call_id: str, task: str, completed: bool) -> str:
    ending = "has finished. Its answer" if completed else "has ended without finishing"
    return (
        f'{AUTOMATED} Your agent {agent_id}, which had the task "{one_line(task, 120)}" '
        f"from call {one_line(call_id, 80)}, {ending}:"
    )


def no_answer(action: str, reason: str | None) -> str:
    what = "Your parent declined to answer" if action == "decline" else "No answer came"
    why = f" ({reason})" if reason else ""
    return f"{what}{why}. Go on as best you can, and say in your report what you assumed."


def not_yet_resumed(agent_id: str) -> str:
    return f"{agent_id} is paused until the call that started it takes it up again. Try again in a moment."
