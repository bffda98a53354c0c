"""Optional dependencies."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        advice = f"This needs an extra. In Retinue's source folder, run: pip install '.[{extra}]'"
        raise ImportError(f"{error}. {advice}") from error
