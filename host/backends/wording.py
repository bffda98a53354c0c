"""What a model reads in place of something that a provider would refuse."""

EMPTY_RESULT = "(no output)"
EMPTY_MESSAGE = "(no message)"
CONTINUE = "Continue."
UNNAMED_TOOL = "unnamed"
INVALID_ARGUMENTS_KEY = "invalid_arguments"


def past_call(name: str, arguments: str) -> str:
    return f"(I called {name} with {arguments})"


def past_result(content: str) -> str:
    return f"<tool_result>\n{content}\n</tool_result>"


def written_call(name: str, arguments: str) -> str:
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'
