"""What a model reads of scripts, and of the questions that code passes on."""

from typing import Any

import msgspec

NOT_IN_CODE = "delegate, map and call work only while a coded agent or a tool is running"
NOBODY_ANSWERED = "nobody above you could answer"
NO_RESULT = "The script has ended. It printed nothing, and its last line is no expression."
NEEDS_MONTY = "scripts need the package pydantic-monty: pip install pydantic-monty"

WORKFLOW = """\
Run a Python script that starts many agents and reduces their answers. You see only its last expression \
and what it prints. Use it for a job with many like parts. It has these functions:
- await delegate(agent_type, prompt, key=None, output=None) gives an agent's result, with .outcome \
("completed" or "failed"), .text, .output and .detail. `output` is a JSON Schema for the answer.
- await map(agent_type, prompts, limit=None, output=None) gives a list of such results, in order. It \
replaces Python's own map.
- await call(tool, **arguments) runs one of your tools, and gives .content and .is_error.
- log(text) shows progress to the user.
An agent that fails raises nothing. You can import asyncio (for gather), json, re, math and random. There \
are no files and no network. If the script has a fault, send it again corrected: agents that had finished \
are not run again, but its calls are."""


def fault(problem: str) -> str:
    return f"The script failed:\n{problem}"


def relayed(agent_id: str, question: str, schema: Any) -> str:
    form = (
        f"\n\nAnswer with JSON that fits this schema: {msgspec.json.encode(schema).decode()}"
        if schema
        else ""
    )
    return f"From {agent_id}: {question}{form}"
