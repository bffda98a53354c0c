"""What command hooks say to a model."""

from collections.abc import Iterable

BLOCKED = "One of the user's hooks blocked this, and gave no reason."


def hook_failed(cause: str) -> str:
    return f"One of the user's hooks must check this, and {cause}."


def hook_asks(reason: str) -> str:
    return f"One of the user's hooks wants the user to confirm this call first. {reason}".strip()


def hook_absent(why: str) -> str:
    return f"The user must confirm this call, since a hook that checks it cannot run: {why}."


def from_hooks(texts: Iterable[str]) -> str:
    return "\n\n".join(f"[From one of the user's hooks: {each}]" for each in texts)
