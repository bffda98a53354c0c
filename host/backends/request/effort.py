"""Which models take a level of reasoning effort. One that does not would refuse the whole request."""

import re

_CLAUDE_WITHOUT = re.compile(r"claude-3|haiku-4|sonnet-4(?![-.][6-9]\b)|opus-4(?![-.][5-9]\b)")
_OPENAI_WITH = re.compile(r"(?:^|[/:])(?:o[34]|o1(?!-mini|-preview)|gpt-(?:[5-9]|oss))(?!.*-chat)")


def for_claude(model: str, level: str) -> str | None:
    if "claude" not in model or _CLAUDE_WITHOUT.search(model):
        return None
    has_level = not re.search(r"4[-.]5\b" if level == "max" else r"4[-.][56]\b", model)
    return level if has_level else at_most_high(level)


def openai_has_it(model: str) -> bool:
    return bool(_OPENAI_WITH.search(model))


def at_most_high(level: str) -> str:
    """The levels above differ from model to model."""
    return "high" if level in ("xhigh", "max") else level
