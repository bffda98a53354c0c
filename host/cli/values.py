"""The values of options, read and checked."""

import json
import math
from typing import Any

from retinue.cli.options import Options
from retinue.cli.streams import UsageError
from retinue.protocol.schemas import schema_problem
from retinue.protocol.text import excerpt

_LEAST = {
    "outage_timeout": 0,
    "max_live": 1,
    "max_depth": 0,
    "max_requests": 1,
    "max_total_tokens": 1,
    "max_agents": 1,
    "context_window": 1,
}
_UNITS = {"max_cost": "US dollars", "max_seconds": "seconds", "request_timeout": "seconds"}
_LARGEST_SCHEMA = 2**20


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


def agent_models(given: list[str] | None) -> dict[str, str]:
    return pairs(given, "--agent-model ALIAS=SPEC")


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


def _price(text: str) -> tuple[float, ...]:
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
    return {spec.strip() or model: _price(text) for spec, _, text in split}


def json_schema(given: str) -> dict[str, Any]:
    """From a file, or written out."""
    source = "--json-schema" if given.lstrip().startswith("{") else f"--json-schema {given}"
    try:
        schema = json.loads(given if source == "--json-schema" else _read_schema(given))
    except OSError as error:
        raise UsageError(f"{source} cannot be read: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{source} is not valid JSON: {error}") from None
    if problem := schema_problem(schema) if isinstance(schema, dict) else "it must be an object":
        raise UsageError(f"{source} is not a valid JSON Schema: {problem}")
    return dict(schema)


def _read_schema(path: str) -> bytes:
    with open(path, "rb") as file:
        data = file.read(_LARGEST_SCHEMA + 1)
    if len(data) > _LARGEST_SCHEMA:
        raise UsageError(f"--json-schema {path} is larger than the limit of 1 MiB")
    return data
