"""What the loop itself says to a model."""

from retinue.actors.wording import AUTOMATED

NEVER_RAN = "The run ended before this call started, so it never ran."
OUTCOME_UNKNOWN = "The run was stopped while this call was running, so its outcome is unknown."
NO_TOOLS = "You have no tools. Answer in words."
ELIDED = "[This result was removed to make room. Make the call again if you still need it.]"
CUT_OFF = (
    f"{AUTOMATED} Your last message hit the output limit and was cut off. An unfinished tool call in it was "
    "not run. Send it again, shorter, or in several turns."
)
READ_OVERFLOW = "Read on in a result that was too long to show whole. `offset` counts characters."


def past_deadline(seconds: float) -> str:
    return f"This call passed its {seconds:g} s deadline, so its outcome is unknown. It may still be running."


def excerpt_notice(length: int, head: int, tail: int, path: str, tool: str) -> str:
    return (
        f"\n\n[This is an excerpt: the first {head} and the last {tail} of {length} characters. "
        f"The whole text is in the file {path} and {tool} can read it.]\n\n"
    )


def overflow_page(offset: int, end: int, length: int) -> str:
    more = f" Go on with offset={end}." if end < length else ""
    return f"\n\n[Characters {offset} to {end} of {length}.{more}]"


def not_an_overflow_file(problem: str) -> str:
    return f"That cannot be read: {problem}. Give the `path` that an excerpt named, and an `offset`."
