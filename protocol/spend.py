"""What model requests cost."""

from typing import TypeVar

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


def spent_beyond(total: Spent, counted: Spent | None) -> Spent:
    """The part of `total` that `counted` does not cover."""
    if counted is None:
        return total
    return Spent(
        input_tokens=_excess(total.input_tokens, counted.input_tokens),
        output_tokens=_excess(total.output_tokens, counted.output_tokens),
        cache_read_tokens=_excess(total.cache_read_tokens, counted.cache_read_tokens),
        cache_write_tokens=_excess(total.cache_write_tokens, counted.cache_write_tokens),
        cost=_excess(total.cost, counted.cost),
    )


def _sum(first: _Figure | None, second: _Figure | None) -> _Figure | None:
    return second if first is None else first if second is None else first + second


def _excess(total: _Figure | None, counted: _Figure | None) -> _Figure | None:
    return total if total is None or counted is None else max(total, counted) - counted
