"""The values of options, read and checked."""

import json
import math
from typing import Any

from retinue.cli.options import Options
from retinue.cli.streams import UsageError
from retinue.protocol.text import excerpt

_LEAST = {
    "max_live": 1,
    "max_depth": 0,
    "max_requests": 1,
    "max_total_tokens": 1,
    "max_agents": 1,
    "context_window": 1,
}
_UNITS = {"max_cost": "US dollars", "max_seconds": "seconds", "request_timeout": "seconds"}


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def check_limits(options: Options) -> None:
    for name, least in _LEAST.items():
        if (count := getattr(options, name)) is not None and count < least:
            raise UsageError(f"{flag(name)} must be {least} or more, not {count}")
    for name, unit in _UNITS.items():
        if (amount := getattr(options, name)) is not None and not 0 < amount < math.inf:
            raise UsageError(f"{flag(name)} must be a positive number of {unit}, not {amount:g}")


def pairs(given: list[str] | None, usage: str) -> dict[str, str]:
    """Of an option such as `--agent-model ALIAS=SPEC`. The last of a name wins."""
    found = {}
    for each in given or ():
        name, _, value = (part.strip() for part in each.partition("="))
        if not (name and value):
            raise UsageError(f"write {usage}, not {excerpt(each, 80)!r}")
        found[name] = value
    return found


def request_options(given: list[str] | None) -> dict[str, Any]:
    """A value that cannot be meant as JSON, such as `low`, is text."""
    options = {}
    for name, text in pairs(given, "--option KEY=JSON").items():
        try:
            options[name] = json.loads(text)
        except (ValueError, RecursionError) as error:
            if text[0] in '{["':
                raise UsageError(f"--option {name} is not valid JSON: {error}") from None
            options[name] = text
    return options


def price(text: str) -> tuple[float, ...]:
    try:
        figures = tuple(map(float, text.split(",")))
    except ValueError:
        figures = ()
    if not (2 <= len(figures) <= 4 and all(0 <= each < math.inf for each in figures)):
        raise UsageError(
            "--price takes US dollars for a million tokens: input, output, and optionally cache reads "
            f"and cache writes, as in 3,15. It got {excerpt(text, 80)!r}"
        )
    return figures


def prices(given: list[str] | None, model: str) -> dict[str, tuple[float, ...]]:
    """By spec. One that names none is for `model`."""
    split = (each.rpartition("=") for each in given or ())
    return {spec.strip() or model: price(text) for spec, _, text in split}
