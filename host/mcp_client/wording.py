"""What the MCP client says to models."""

from retinue.protocol.text import excerpt

LONGEST_INSTRUCTIONS = 8000


def left_out(kind: str, media_type: str | None) -> str:
    taken = "text, and PNG, JPEG, GIF, WebP and PDF files of up to 20 MiB"
    return f"[{kind} content ({media_type or 'of unknown type'}) is left out: you can be shown only {taken}]"


def link(name: str, uri: str) -> str:
    return f"[resource {name}: {uri}]"


def silent(server: str, seconds: float) -> str:
    return (
        f"The MCP server '{server}' was silent for {seconds:g} s, so the call was cancelled. "
        "Its outcome is unknown: check before you repeat it."
    )


def lost(server: str, cause: str) -> str:
    return (
        f"The connection to the MCP server '{server}' was lost ({cause}). The outcome of this call is "
        "unknown: check before you repeat it. The next call connects afresh."
    )


def failed(server: str, cause: str) -> str:
    return f"The call to the MCP server '{server}' failed: {cause}"


def not_run(cause: str) -> str:
    return f"The tool did not run: {cause}"


def server_instructions(server: str, prefix: str, instructions: str) -> str:
    said = excerpt(instructions, LONGEST_INSTRUCTIONS)
    return f"The MCP server '{server}' says of its tools ({prefix}*):\n{said}"


def question_for_parent(server: str, message: str) -> str:
    return f"The MCP server '{server}', whose tool I am using, asks: {message}"
