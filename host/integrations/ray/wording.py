"""What a parent's model reads when a child could not be placed, or was lost."""

from collections.abc import Mapping

POOL_CLOSED = "its pool was closed"
WORKER_GONE = "its worker is gone"
DISCONNECTED = "this process is no longer connected to Ray"


def lost(cause: str) -> str:
    return (
        f"{WORKER_GONE} ({cause}), so its outcome is unknown. It was not run again, and may have "
        "done part or all of its job: check before you repeat it"
    )


def not_resumed(cause: str, why: str | None) -> str:
    return f"{cause}; it could not go on elsewhere: {why}"


def no_worker(needs: Mapping[str, float], seconds: float) -> str:
    wanted = ", ".join(f"{name}={amount:g}" for name, amount in needs.items())
    return f"no node of the Ray cluster could run a worker{wanted and f' with {wanted}'} within {seconds:g} s"


def worker_failed(cause: str) -> str:
    return f"a Ray worker failed to start ({cause})"
