"""The numbers that bound a loop."""

import functools

import msgspec


class Limits(msgspec.Struct, frozen=True, gc=False):
    """Times are in seconds."""

    max_rounds: int
    max_identical_calls: int
    max_retries: int
    max_requests: int | None
    request_timeout: float
    tool_timeout: float | None
    park_idle_timeout: float
    drain_grace: float

    def __post_init__(self) -> None:
        for name, value in msgspec.structs.asdict(self).items():
            if name == "max_retries":
                if value is None or value < 0:
                    raise ValueError(f"max_retries must be 0 or more, not {value!r}")
            elif not (name in ("max_requests", "tool_timeout") if value is None else value > 0):
                raise ValueError(f"{name} must be positive, not {value!r}")


# The thousands of loops of a fan-out have the same limits, so they are checked once.
shared_limits = functools.lru_cache(maxsize=64)(Limits)
