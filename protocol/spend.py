"""What model requests cost."""

from typing import TypeVar

import msgspec

from retinue.protocol.value import Value

_Figure = TypeVar("_Figure", int, float)


class Spent(Value, frozen=True, kw_only=True, gc=False):
    """Tokens and US dollars. A figure that no provider reported is `None`, which is not zero.

    `input_tokens` includes the cached tokens, which the two cache figures break out.
    """

    input_tokens: int | None = None
    output_tokens: int | None = None
    cache_read_tokens: int | None = None
    cache_write_tokens: int | None = None
    cost: float | None = None

    @property
    def total_tokens(self) -> int | None:
        return _sum(self.input_tokens, self.output_tokens)

    def __add__(self, other: "Spent") -> "Spent":
        return Spent(
            input_tokens=_sum(self.input_tokens, other.input_tokens),
            output_tokens=_sum(self.output_tokens, other.output_tokens),
            cache_read_tokens=_sum(self.cache_read_tokens, other.cache_read_tokens),
            cache_write_tokens=_sum(self.cache_write_tokens, other.cache_write_tokens),
            cost=_sum(self.cost, other.cost),
        )


def add_spent(first: Spent | None, second: Spent | None) -> Spent | None:
    return second if first is None else first if second is None else first + second


def spent_beyond(total: Spent | None, counted: Spent | None) -> Spent | None:
    """The part of `total` that `counted` does not cover, if there is any."""
    known = msgspec.structs.asdict(counted or Spent())
    beyond = {
        name: figure - (known[name] or 0)
        for name, figure in msgspec.structs.asdict(total or Spent()).items()
        if figure is not None and (known[name] is None or figure > known[name])
    }
    return Spent(**beyond) if beyond else None


def _sum(first: _Figure | None, second: _Figure | None) -> _Figure | None:
    return second if first is None else first if second is None else first + second
