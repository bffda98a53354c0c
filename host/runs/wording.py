"""What a model reads when a hook steps in."""


def hook_failed(name: str, error: str) -> str:
    return f"the {name} hook failed with {error}"


def result_withheld(reason: str) -> str:
    return f"The call ran, but its result is withheld: {reason or 'a hook refused it'}."
