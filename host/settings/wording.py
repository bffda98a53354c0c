"""What command hooks say to a model."""

BLOCKED = "One of the user's hooks blocked this, and gave no reason."


def hook_failed(cause: str) -> str:
    return f"One of the user's hooks must check this call, and {cause}."


def hook_asks(reason: str) -> str:
    return f"One of the user's hooks wants the user to confirm this call first. {reason}".strip()


def with_feedback(result: str, feedback: list[str]) -> str:
    return "\n\n".join([result, *(f"[From one of the user's hooks: {each}]" for each in feedback)])
