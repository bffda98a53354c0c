"""Typed answers: the shape that an agent's last message must have."""

import functools
import re
from typing import Any

import msgspec
import msgspec.inspect
from msgspec.structs import replace

from retinue.protocol import RunResult
from retinue.protocol.schemas import misfit, schema_problem
from retinue.protocol.text import describe, one_line

_FENCED = re.compile(r"```[A-Za-z]*\s(.*)```", re.DOTALL)
_PYDANTIC_CODE = re.compile(r"'type': 'function-|'post_init': |'custom_init': True")


class AnswerFormat:
    """Checks answers against `output`, which is a JSON Schema or a type that msgspec can decode."""

    def __init__(self, output: Any, retries: int) -> None:
        self.output, self.retries = output, retries
        if isinstance(output, dict):
            if problem := schema_problem(output):
                raise ValueError(f"output is not a valid JSON Schema: {problem}")
            self.schema = output
        elif hasattr(output, "model_json_schema"):  # a pydantic model
            self.schema = output.model_json_schema()
        else:
            try:
                self.schema = msgspec.json.schema(output)
            except TypeError as error:
                raise ValueError(f"output must be a JSON Schema or a type that has one: {error}") from None

    @functools.cached_property
    def validates(self) -> bool:
        """Whether its type has checks in code, which its schema cannot stand for."""
        if isinstance(self.output, dict):
            return False
        if hasattr(self.output, "model_json_schema"):
            import pydantic

            return bool(_PYDANTIC_CODE.search(repr(pydantic.TypeAdapter(self.output).core_schema)))
        return _has_post_init(msgspec.inspect.type_info(self.output), set())

    def stands_for(self, schema: dict[str, Any]) -> bool:
        """Whether that is its own schema, or one of its name, as from before a deploy changed the type."""
        ours, theirs = (each.get("title") or each.get("$ref") for each in (self.schema, schema))
        return ours == theirs if ours else msgspec.json.encode(self.schema) == msgspec.json.encode(schema)

    @property
    def instructions(self) -> str:
        schema = msgspec.json.encode(self.schema).decode()
        return f"Your last message must be nothing but one JSON value that fits this JSON Schema: {schema}"

    def correction(self, problem: str) -> str:
        return f"That answer was not accepted: {problem}. Send the whole answer again. {self.instructions}"

    def check(self, result: RunResult) -> RunResult:
        """Gives a completed result with its answer as an object, or as a failure if that does not fit."""
        if result.outcome != "completed":
            return result
        fenced = _FENCED.fullmatch(result.text.strip())
        text = (fenced[1] if fenced else result.text).strip()
        try:
            return replace(result, text=text, output=self._decode(text))
        except Exception as error:  # the type's own checks may raise anything
            problem = one_line(str(error) or describe(error), 2000)
            return replace(result, text=text, outcome="failed", reason="invalid-answer", detail=problem)

    def _decode(self, text: str) -> Any:
        if hasattr(self.output, "model_validate_json"):
            return self.output.model_validate_json(text)
        if not isinstance(self.output, dict):
            return msgspec.json.decode(text, type=self.output)
        if problem := misfit(value := msgspec.json.decode(text), self.schema):
            raise ValueError(problem)
        return value


def _has_post_init(part: object, seen: set[int]) -> bool:
    if id(part) in seen:
        return False
    seen.add(id(part))
    if isinstance(part, msgspec.inspect.Type | msgspec.inspect.Field):
        kind = getattr(part, "cls", None)
        return hasattr(kind, "__post_init__") or any(
            _has_post_init(each, seen) for each in msgspec.structs.astuple(part)
        )
    return isinstance(part, tuple) and any(_has_post_init(each, seen) for each in part)
