"""What a model reads from a backend: stand-ins for what a provider would refuse, and a list of tools."""

from collections.abc import Iterable

EMPTY_RESULT = "(no output)"
EMPTY_MESSAGE = "(no message)"
ATTACHED_TO_RESULTS = "These came with the results above."
CONTINUE = "Continue."
UNNAMED_TOOL = "unnamed"
INVALID_ARGUMENTS_KEY = "invalid_arguments"


def attached(name: str) -> str:
    return f"[Attached: {name}]"


def cannot_see(name: str, media_type: str) -> str:
    return f"[{name} ({media_type}) is attached, but you cannot see it: this model does not take it.]"


def past_call(name: str, arguments: str) -> str:
    return f"(I called {name} with {arguments})"


def past_result(content: str) -> str:
    return f"<tool_result>\n{content}\n</tool_result>"


def written_call(name: str, arguments: str) -> str:
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def tool_listing(declarations: Iterable[str]) -> str:
    listed, example = "\n".join(declarations), '{"name": <function-name>, "arguments": <args-json-object>}'
    return (
        f"### Tools\n\nYou can call these functions:\n<tools>\n{listed}\n</tools>\n\n"
        f"Write each call as JSON in <tool_call></tool_call> tags:\n<tool_call>\n{example}\n</tool_call>"
    )
