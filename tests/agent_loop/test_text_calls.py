import json

import pytest

from retinue.agent_loop.text_calls import calls_in_text
from retinue.protocol import ToolSpec

SCHEMA = {
    "type": "object",
    "properties": {"path": {"type": "string"}, "offset": {"type": "integer"}},
    "required": ["path"],
    "additionalProperties": False,
}
TOOLS = {"read_file": ToolSpec("read_file", "", SCHEMA)}
CALL = '{"name": "read_file", "arguments": {"path": "a"}}'


@pytest.mark.guarantee("model.text-call")
@pytest.mark.parametrize(
    ("text", "count", "rest"),
    [
        (CALL, 1, ""),
        (f"```json\n{CALL}\n```", 1, ""),
        (f"```xml\n<tool_call>{CALL}</tool_call>\n```", 1, ""),
        (f"<tools>{CALL}</tools>", 1, ""),
        (f"<tools>\n{CALL}\n{CALL}\n</tools>", 2, ""),
        (f"<tool_call>\r\n{CALL}", 1, ""),
        (f'<tools>\n{{"type": "function", "function": {CALL}\n</tools>', 1, ""),
        (f"<tools>\n{CALL}\n{CALL[:-1]}</tools>", 2, ""),
        (f"{CALL}\n</tool_call>", 1, ""),
        (f"<think>Use {{it}}.</think>\n{CALL}", 1, ""),
        (f"I will look.\n<tool_call>{CALL}</tool_call><tool_call>{CALL}</tool_call>", 2, "I will look."),
        (f"For more information: <tool_call>{CALL}</tool_call>", 1, "For more information:"),
        ('read_file "a"\n', 1, ""),
        (f"[TOOL_CALLS][{CALL}, {CALL}]", 2, ""),
        ('<|python_tag|>{"name": "ReadFile", "parameters": {"path": "a", "offset": null}}', 1, ""),
        (json.dumps({"function": {"name": "read_file", "arguments": '{"path": "a"}'}}), 1, ""),
        ('<function=read_file>{"path": "a"}</function>', 1, ""),
        (
            "<tool_call>\n<function=read_file>\n<parameter=path>\na\n</parameter>\n</function>\n</tool_call>",
            1,
            "",
        ),
        ('[read_file(path="a"), read_file(path="a")]', 2, ""),
    ],
)
def test_a_call_written_as_text_is_a_call(text, count, rest):
    found = calls_in_text(text, TOOLS)
    calls = [(call.id, call.name, json.loads(call.arguments)) for call in found.calls]
    assert (calls, found.rest) == ([("", "read_file", {"path": "a"})] * count, rest)


def test_arguments_may_hold_a_closing_tag_or_a_fence():
    path = "</tool_call> ``` é"
    written = json.dumps({"name": "read_file", "arguments": {"path": path}})
    (call,) = calls_in_text(f"<tool_call>{written}</tool_call>", TOOLS).calls
    assert json.loads(call.arguments) == {"path": path}


@pytest.mark.parametrize(
    "text",
    [
        '<tool_call>{"name": "read_file", "arguments": {"path": </tool_call>',
        f"<tool_call>{CALL[:-1]}",
        f"<tool_call>{CALL[:-2]}</tool_call>",
        '<tool_call>{"name": "other", "arguments": {}}</tool_call>',
        '{"name": "other", "arguments": {}}',
        '{"name": "read_file", "arguments": {"junk": 1}}',
        '{"name": "read_file", "arguments": {"path": "a"',
        f'<tools>{CALL}\n{{"name": "read_file"}}</tools>',
        f"{CALL}\nThe file says 42.",
        f"Let me read it:\n```json\n{CALL}\n```",
        f"I'll read it.\n{CALL}",
        pytest.param(f"<tools>{CALL * 129}</tools>", id="too many"),
    ],
)
def test_what_only_looks_like_a_call_is_neither_run_nor_an_answer(text):
    assert calls_in_text(text, TOOLS).calls == ()


@pytest.mark.parametrize(
    "text",
    [
        "",
        "It is 42 (I checked).",
        '{"name": "Ada", "age": 36}',
        '{"name": "read_file"}',
        "[1, {}]",
        "[a link](b)",
        "read_file(path) reads a file.",
        'read_file "a" reads a file.',
        'Done "a"',
        "<tools><tool>saw (new)</tool></tools>",
        f"Send this:\n```json\n{CALL}\n```",
        f"Send this:\n```\n<tool_call>{CALL}</tool_call>\n```\nThen wait.",
        f"Write `<tool_call>{CALL}</tool_call>`",
        f"A model writes <tool_call>{CALL}</tool_call> and waits.",
        f"For example:\n<tool_call>{CALL}</tool_call>",
        f"Let me show an example:\n```json\n{CALL}\n```",
        f"The log says:\n> <tool_call>{CALL}</tool_call>",
        f"{CALL} is what a call is.",
    ],
)
def test_an_answer_stays_an_answer(text):
    assert calls_in_text(text, TOOLS) is None


@pytest.mark.parametrize(
    "unit", ["<tools>", "<tools>{", "[", "`", " ", "<function=a>", "a <tools>{} b", "read_file(", "<tools> "]
)
def test_a_long_repetition_is_no_call(unit):
    for start in ("", "<tools>", "<function=read_file><parameter=path>"):
        found = calls_in_text(start + unit * 30_000 + "{", TOOLS)
        assert found is None or found.calls == ()
