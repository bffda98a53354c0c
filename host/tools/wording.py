"""What providers say to a model."""

import json
import re
import shlex
from collections.abc import Iterable, Sequence

from retinue.protocol.text import excerpt, one_line

_ADVICE = re.compile(
    r"Permission denied: \S+ needs [^`]*? there is nobody to ask[^`]*`(--allow .*)` or allow="
)
NOT_ANSWERED = "The user gave no answer. Go on as best you can, and say what you assumed."
RESULT_NOT_JSON = "{} ran, but its result cannot be written as JSON: {}"
CANNOT_WAIT = "The tool returned Later, which only a tool that a Host's agent calls can do."
TIMED_OUT = "No result came for this call in the time that it was given, so its outcome is unknown."
UNCONFIRMED = "Permission denied: nobody can be asked, so the call did not run. Do not try it again. {}"
PROTECTED = "The file grants permissions or is run later, so each write to it needs a person's approval."
LEAVES_SANDBOX = "Each command that leaves the sandbox needs a person's approval."
NO_SANDBOX = (
    "Commands have no sandbox here, so one could get round a denied path or the sandbox setting, and allow "
    "rules do not count. Install bubblewrap and leave sandbox.enabled on, or accept the risk with "
    "--no-sandbox or sandbox=False."
)


def unknown_tool(name: str, known: Iterable[str]) -> str:
    listed = excerpt(", ".join(known), 2000) or "none"
    return f"There is no tool named '{one_line(name, 80)}'. The tools you have: {listed}."


def bad_arguments(tool: str, cause: str, parameters: Iterable[str]) -> str:
    takes = ", ".join(parameters) or "no arguments"
    return f"{tool} did not run: {one_line(cause, 400)}. It takes a JSON object with: {takes}."


def not_json(cause: Exception) -> str:
    return f"the arguments are not valid JSON ({cause})"


def tool_failed(tool: str, cause: str) -> str:
    return f"{tool} failed: {cause}"


def denied_by_rule(tool: str) -> str:
    return (
        f"Permission denied: the user's rules forbid {one_line(tool, 80)}, so it did not run. "
        "Do not try it again. Go on without it, or report what you could not do."
    )


def denied_by_user(tool: str, reason: str = "") -> str:
    return (
        f"Permission denied: the user refused this call to {one_line(tool, 80)}, so it did not run. "
        "Do not repeat it. Go on without it, or report what you could not do."
    ) + (f"\nThe user's reason: {reason}" if reason else "")


def denied_by_hook(reason: str) -> str:
    return f"This call was denied, and did not run: {reason.removesuffix('.') or 'a hook refused it'}."


def nobody_to_ask(tool: str, rules: Sequence[str], failure: str | None = None) -> str:
    """`rules` are the narrowest that would permit the call, if there are any."""
    tool = one_line(tool, 80)
    rules = [one_line(rule, 200) for rule in rules[:10]] or [tool]
    flags = " ".join(f"--allow {shlex.quote(rule)}" for rule in rules)
    why = f"asking failed ({one_line(failure, 200)})" if failure else "there is nobody to ask"
    return (
        f"Permission denied: {tool} needs the user's permission and {why}, so it did not run. "
        f"Do not try it again. Report that the user can permit it with `{flags}` "
        f"or allow={json.dumps(rules)}."
    )


def flags_advised(result: str) -> str | None:
    """Gives the flags that a result of `nobody_to_ask` advises."""
    found = _ADVICE.match(result)
    return found[1] if found else None
