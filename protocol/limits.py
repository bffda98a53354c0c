"""Checks of what the application passes. The sizes are far above real use."""

from numbers import Real

MAX_PROMPT_CHARACTERS = 16_000_000
MAX_RESULT_CHARACTERS = 64_000_000
MAX_CALLS_IN_REPLY = 10_000
MAX_KEY_CHARACTERS = 200


def check_prompt(text: object, what: str = "a message") -> str:
    if not isinstance(text, str):
        raise TypeError(f"{what} must be text, not {type(text).__name__}")
    if len(text) > MAX_PROMPT_CHARACTERS:
        raise ValueError(f"{what} has {len(text):,} characters, and the limit is {MAX_PROMPT_CHARACTERS:,}")
    return text


def check_key(key: object, what: str = "key") -> str:
    if not (isinstance(key, str) and 0 < len(key) <= MAX_KEY_CHARACTERS and key.isprintable()):
        raise ValueError(
            f"{what} must be 1 to {MAX_KEY_CHARACTERS} printable characters, not {repr(key)[:60]}"
        )
    return key


def check_count(value: object, name: str) -> None:
    if not (isinstance(value, int) and value >= 1):
        raise ValueError(f"{name} must be a whole number of at least 1, not {value!r}")


def check_at_least(value: object, name: str, least: int) -> None:
    if not (isinstance(value, Real) and float(value) >= least):
        raise ValueError(f"{name} must be a number of at least {least}, not {value!r}")


def check_positive(value: object, name: str) -> None:
    if not (isinstance(value, Real) and float(value) > 0):
        raise ValueError(f"{name} must be a positive number, not {value!r}")


def check_switches(**switches: object) -> None:
    """Refuses a value that would count as true by accident, such as "false" from the environment."""
    for name, value in switches.items():
        if not isinstance(value, int | None):
            raise TypeError(f"{name} must be True or False, not {value!r}")
