"""The values of options, read and checked."""

import json
import math
from pathlib import Path
from typing import Any

from retinue.cli.options import ZERO, Options, flag, marked
from retinue.cli.streams import UsageError
from retinue.protocol import Attachment
from retinue.protocol.schemas import schema_problem
from retinue.protocol.text import excerpt

_LARGEST_SCHEMA = 2**20


def check_numbers(options: Options) -> None:
    for name, number in options.given().items():
        if type(number) in (int, float):
            may_be_zero = name in marked(ZERO)
            if not (number >= 0 if may_be_zero else 0 < number < math.inf):
                wanted = "0 or more" if may_be_zero else "a positive number"
                raise UsageError(f"{flag(name)} must be {wanted}, not {number:g}")


def pairs(given: list[str] | None, usage: str) -> dict[str, str]:
    """Reads an option such as `--agent-model ALIAS=SPEC`. The last of a name wins."""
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
    """Reads `--option`. A value that cannot be meant as JSON, such as `low`, is text."""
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
    """Reads `--price`, by spec. A price that names none is for `model`."""
    split = (each.rpartition("=") for each in given or ())
    return {spec.strip() or model: _price(text) for spec, _, text in split}


def attachments(files: list[Path] | None) -> list[Attachment]:
    try:
        return [Attachment.from_path(file) for file in files or ()]
    except (OSError, ValueError) as error:
        raise UsageError(f"--attach: {error}") from None


def json_schema(given: str | None) -> dict[str, Any] | None:
    """Reads a schema that is written out, or in a file."""
    if given is None:
        return None
    source, data = "--json-schema", given.encode(errors="replace")
    try:
        if not given.lstrip().startswith("{"):
            source += f" {given}"
            with open(given, "rb") as file:
                data = file.read(_LARGEST_SCHEMA + 1)
        if len(data) > _LARGEST_SCHEMA:
            raise UsageError(f"{source} is larger than the limit of 1 MiB")
        schema = json.loads(data)
    except OSError as error:
        raise UsageError(f"{source} cannot be read: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{source} is not valid JSON: {error}") from None
    if problem := schema_problem(schema) if isinstance(schema, dict) else "it must be an object":
        raise UsageError(f"{source} is not a valid JSON Schema: {problem}")
    return dict(schema)
