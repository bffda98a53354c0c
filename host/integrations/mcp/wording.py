"""What the MCP server says to models and to people."""

from retinue.protocol.text import one_line
from retinue.tools.approvals import PermissionRequest

INSTRUCTIONS = (
    "Delegate work with `agent`, and continue an agent with `send_message`. Nothing arrives by itself "
    "here: collect the answer of an agent that runs in the background with `task_wait`. Answer an "
    "agent's question with `task_answer`, and stop an agent with `task_stop`."
)
EXPIRED = (
    "This call waited too long for the answer to a permission prompt, and was cancelled. "
    "What it had done by then stands."
)
CANCELLED = "The call was cancelled. What it had done by then stands."
CANNOT_ELICIT = "the MCP client does not support elicitation"
TOO_MANY_PROMPTS = "the MCP client takes no more prompts during this call"
PERMISSION_FORM = {
    "type": "object",
    "properties": {
        "always": {"type": "boolean", "title": "Do not ask about this tool again", "default": False}
    },
}
_ARGUMENTS_SHOWN = 8000


def unanswered(seconds: float) -> str:
    return f"no answer came through the MCP client in {seconds:g} s"


def permission_prompt(request: PermissionRequest) -> str:
    asker = f"The agent {one_line(request.agent_id, 80)}" if request.agent_id else "The caller"
    shown = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in request.arguments[:_ARGUMENTS_SHOWN])
    if (hidden := len(request.arguments) - _ARGUMENTS_SHOWN) > 0:
        shown += f"\n(and {hidden} more characters that are not shown)"
    return f"{asker} asks to use {one_line(request.tool, 80)}. Accept to allow it.\n{shown}"


def wait_again(agent_id: str) -> str:
    return (
        f"STATUS: interim\n{agent_id} is still running, and this call can carry no more permission prompts. "
        f'Call task_wait with agent-id "{agent_id}" now.'
    )
