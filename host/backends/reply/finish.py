"""What a finish reason says of a reply, in the words of every server that is known."""

from typing import Literal

Finish = Literal["whole", "truncated", "overflow", "declined", "transient", "unknown"]

# The worst comes first, for Gemini's reasons in two parts, such as `content_filter: OTHER`.
_REASONS: dict[Finish, str] = {
    "declined": """
        content_filter content_filtered refusal sensitive safety recitation blocklist prohibited_content
        spii language guardrail_intervened error_toxic
    """,
    "overflow": "model_context_window_exceeded context_length_exceeded",
    "transient": """
        error abort aborted cancelled timeout incomplete failed other network_error repetition
        insufficient_system_resource malformed_function_call malformed_model_output malformed_tool_use
        malformed_response unexpected_tool_call too_many_tool_calls schema_enforcement_failed
    """,
    "truncated": "length model_length max_tokens max_output_tokens pause_turn",
    "whole": "stop tool_calls function_call end_turn tool_use stop_sequence eos eos_token completed",
}
_MEANINGS = {reason: finish for finish, reasons in _REASONS.items() for reason in reasons.split()}


def meaning(reason: str) -> Finish:
    if reason in _MEANINGS:
        return _MEANINGS[reason]
    found = {_MEANINGS.get(part.strip()) for part in reason.lower().split(":")}
    return next((finish for finish in _REASONS if finish in found), "unknown")
