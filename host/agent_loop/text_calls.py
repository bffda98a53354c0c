"""Tool calls that a model wrote into the text of its reply, as small models do.

Text is a call where it stands in a tool-call wrapper, or is the whole reply. In a code span, in the middle
of a sentence or after words such as "for example", it is a quotation.
"""

import ast
import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from retinue.protocol import ToolCall, ToolSpec
from retinue.protocol.schemas import misfit
from retinue.tools.repair import match_name, repair_call

MAX_CALLS = 128
_MAX_PYTHON_CHARS = 20_000
_LEAD_IN_CHARS = 200

_TAG = r"tool_calls?|tools?|tool_use|function_calls?|TOOLCALL"
_OPENING = rf"<(?:{_TAG})>|<\|(?:tool_call|python_tag)\|>|\[TOOL_CALLS\]|(?=<function=)"
# Code comes first, so that a wrapper inside it is passed over.
_CODE_OR_OPENING = re.compile(rf"```.*?(?:```|\Z)|`[^`\n]*`|(?P<opening>{_OPENING})", re.DOTALL)
_CLOSING = re.compile(rf"\s*(?:```\s*)?(?:</(?:{_TAG})>|<\|/?(?:tool_call|eom_id)\|>)")
_BLANK_OR_FENCE = re.compile(r"\s*(?:```\w*\s*)?")
_BETWEEN_VALUES = re.compile(r"[\s,;]*(?=\{)")
_LINE_END = re.compile(r"[ \t\r]*(?:\n|\Z|<|\[TOOL_CALLS)")
_FUNCTION_TAG = re.compile(r"<function=([^>\s]{1,200})>")
_PARAMETER_TAG = re.compile(r"\s*<parameter=([^>\s]{1,200})>\n?(.*?)\n?</parameter>", re.DOTALL)
_PYTHON_CALL = re.compile(r"\[?([\w.]{1,200})\(")
_COMMAND = re.compile(r'(\w+) "([^"\n]*)"')  # as in a shell, for a tool that needs one argument
_EXAMPLE = re.compile(
    r"example|e\.g\.|for instance|like (?:this|so)|looks? like|syntax|format", re.IGNORECASE
)
_INTENT = re.compile(r"\b(?:I will|I'll|I need to|I(?: am|'m) going to|let me|let's)\b", re.IGNORECASE)
_NAME_KEYS = ("name", "tool", "tool_name", "function")
_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
_CALL_KEYS = frozenset((*_NAME_KEYS, *_ARGUMENT_KEYS, "id", "type"))
_UNREADABLE = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)
_read_json = json.JSONDecoder(strict=False).raw_decode  # not strict: models put line breaks in strings


class TextCalls(NamedTuple):
    """The calls that were found in a reply, and the rest of its text.

    These calls have no ids. With none, the text only looks like a call, and the model is asked again.
    """

    calls: tuple[ToolCall, ...]
    rest: str


def calls_in_text(text: str, tools: Mapping[str, ToolSpec]) -> TextCalls | None:
    """Finds the calls in a reply, or gives None for an ordinary answer."""
    if (command := _COMMAND.fullmatch(text.strip())) and command[1] in tools:
        keys = tools[command[1]].parameters.get("required") or ()
        written = {"name": command[1], "arguments": dict.fromkeys(keys, command[2])}
        return TextCalls(_checked([written], tools) if len(keys) == 1 else (), "")
    if "{" not in text and "<function=" not in text and "(" not in text:
        return None
    if text.lstrip().startswith("<think>"):
        text = text.partition("</think>")[2]
    text = text.strip()
    return _whole_reply(text, tools) or _wrapped(text, tools) or _announced(text, tools)


def _whole_reply(text: str, tools: Mapping[str, ToolSpec]) -> TextCalls | None:
    if text.startswith("```") and text.endswith("```"):
        text = text[:-3].partition("\n")[2].strip()
        if text.startswith("<"):
            return _wrapped(text, tools)
    if not _begins_call(text, 0, tools):
        return None
    try:
        values, end = _read(text, 0)
    except _UNREADABLE:
        named = re.match(r'[\[\s]*\{\s*"name"\s*:\s*"([^"]{1,200})"\s*,\s*"(?:arguments|parameters)"', text)
        return TextCalls((), "") if named and match_name(named[1], tools) else None
    if not values or not all(_is_call_without_wrapper(value, tools) for value in values):
        return None
    rest = text[end:]
    if rest and not _CLOSING.fullmatch(rest):
        # What follows on later lines is likely to be a result that the model made up.
        return TextCalls((), rest.strip()) if _LINE_END.match(rest) and not _EXAMPLE.search(rest) else None
    return TextCalls(_checked(values, tools), "")


def _wrapped(text: str, tools: Mapping[str, ToolSpec]) -> TextCalls | None:
    if "<" not in text and "[TOOL_CALLS]" not in text:
        return None
    values: list[Any] = []
    prose: list[str] = []
    position = prose_start = 0
    while found := _CODE_OR_OPENING.search(text, position):
        position = max(found.end(), found.start() + 1)
        if found["opening"] is None:
            continue
        start = _skip(_BLANK_OR_FENCE, text, found.end())
        lead_in = text[max(prose_start, found.start() - _LEAD_IN_CHARS) : found.start()]
        if not _begins_call(text, start, tools) or _is_example(lead_in):
            continue
        try:
            written, end = _read(text, start)
        except _UNREADABLE:
            return TextCalls((), text[: found.start()].strip()) if _may_precede_call(lead_in) else None
        position = _skip(_CLOSING, text, end)
        if _may_precede_call(lead_in) or _LINE_END.match(text, position):
            values += written
            prose.append(text[prose_start : found.start()].strip())
            prose_start = position
    if not values:
        return None
    prose.append(text[prose_start:].strip())
    return TextCalls(_checked(values, tools), "\n".join(filter(None, prose)))


def _announced(text: str, tools: Mapping[str, ToolSpec]) -> TextCalls | None:
    """Notices a reply that says what it will do and ends with a bare call, since that is no answer."""
    start = text.rfind("```", 0, -3) if text.endswith("```") else text.rfind("\n{")
    if start <= 0:
        return None
    lead_in = text[max(0, start - _LEAD_IN_CHARS) : start]
    if _INTENT.search(lead_in) and not _is_example(lead_in) and _whole_reply(text[start:].strip(), tools):
        return TextCalls((), text[:start].strip())
    return None


def _skip(pattern: re.Pattern[str], text: str, position: int) -> int:
    found = pattern.match(text, position)
    return found.end() if found else position


def _is_example(lead_in: str) -> bool:
    """Whether the sentence before a call introduces it as one, or the call is in a block quote."""
    sentence = lead_in.rstrip().rpartition("\n")[2].rpartition(". ")[2]
    introduces = not sentence.endswith(".") or sentence.endswith("e.g.")
    shows = any(not sentence[: cue.start()][-1:].isalpha() for cue in _EXAMPLE.finditer(sentence))
    return sentence == ">" or (introduces and shows)


def _may_precede_call(lead_in: str) -> bool:
    return lead_in.rstrip(" \t")[-1:] in ("", "\n", ".")


def _begins_call(text: str, start: int, tools: Mapping[str, ToolSpec]) -> bool:
    if python := _PYTHON_CALL.match(text, start):
        return python[1] in tools
    return text.startswith(("{", "[", "<function="), start)


def _read(text: str, start: int) -> tuple[list[Any], int]:
    """Reads the values that are written from `start` on, in any of three notations, and gives their end."""
    if tag := _FUNCTION_TAG.match(text, start):
        return _read_tags(text, tag)
    if _PYTHON_CALL.match(text, start):
        return _read_python(text, start)
    value, end = _read_object(text, start)
    if isinstance(value, dict) and isinstance(value.get("tool_calls"), list):
        value = value["tool_calls"]
    values = value if isinstance(value, list) else [value]
    while gap := _BETWEEN_VALUES.match(text, end):
        value, end = _read_object(text, gap.end())
        values.append(value)
    return values, end


def _read_object(text: str, start: int) -> tuple[Any, int]:
    """Reads JSON. Models lose count of braces, so one is added if a tag shows that the call is whole."""
    try:
        return _read_json(text, start)
    except json.JSONDecodeError as error:
        written = text[start : error.pos].rstrip()
        if not (written.endswith("}") and _CLOSING.match(text, error.pos)):
            raise
        return _read_json(written + "}")[0], error.pos


def _read_tags(text: str, tag: re.Match[str]) -> tuple[list[Any], int]:
    """Reads `<function=NAME>`, which holds JSON (Llama) or `<parameter=KEY>` tags (Qwen)."""
    end = text.index("</function>", tag.end())
    body = text[tag.end() : end].strip()
    arguments, position = _read_json(body) if body.startswith("{") else ({}, 0)
    while parameter := _PARAMETER_TAG.match(body, position):
        arguments[parameter[1]], position = parameter[2], parameter.end()
    if position < len(body):
        raise ValueError("not a parameter")
    return [{"name": tag[1], "arguments": arguments}], end + len("</function>")


def _read_python(text: str, start: int) -> tuple[list[Any], int]:
    """Reads `name(key="value")`, or a list of such calls."""
    source = text[start : start + _MAX_PYTHON_CHARS].partition("</")[0].rstrip()
    parsed = ast.parse(source, mode="eval").body
    values = []
    for call in parsed.elts if isinstance(parsed, ast.List) else [parsed]:
        if not isinstance(call, ast.Call) or call.args:
            raise ValueError("not a call with named arguments")
        arguments = {keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords}
        values.append({"name": ast.unparse(call.func), "arguments": arguments})
    return values, start + len(source)


def _parts(value: Any) -> tuple[str, Any] | None:
    """Gives the name and arguments of a value that has the shape of a call."""
    if isinstance(value, dict) and isinstance(value.get("function"), dict):
        value = value["function"]
    if not isinstance(value, dict) or not value.keys() <= _CALL_KEYS:
        return None
    name = next((value[key] for key in _NAME_KEYS if key in value), None)
    arguments = next((value[key] for key in _ARGUMENT_KEYS if key in value), None)
    return (name, arguments) if isinstance(name, str) else None


def _is_call_without_wrapper(value: Any, tools: Mapping[str, ToolSpec]) -> bool:
    """The test is stricter than for a call in a wrapper, since an answer may be JSON with a `name`."""
    parts = _parts(value)
    if parts is None or parts[1] is None or not tools:
        return False
    return match_name(parts[0], tools) is not None or isinstance(value.get("arguments"), dict)


def _checked(values: list[Any], tools: Mapping[str, ToolSpec]) -> tuple[ToolCall, ...]:
    """Gives all the calls, or none if any of them names no offered tool or does not fit its schema."""
    if len(values) > MAX_CALLS:
        return ()
    calls = []
    for value in values:
        if (parts := _parts(value)) is None:
            return ()
        try:
            arguments = json.dumps(parts[1], ensure_ascii=False, allow_nan=False)
            call = repair_call(ToolCall("", parts[0], arguments.encode(errors="replace").decode()), tools)
            if call.name not in tools or misfit(json.loads(call.arguments), tools[call.name].parameters):
                return ()
        except _UNREADABLE:
            return ()
        calls.append(call)
    return tuple(calls)
