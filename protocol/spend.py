"""What model requests cost."""

from msgspec.structs import asdict, astuple

from retinue.protocol.value import Value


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
        read, written = self.input_tokens, self.output_tokens
        return read if written is None else written + (read or 0)

    def __add__(self, other: "Spent") -> "Spent":
        read, written, cached, kept, cost = astuple(self)
        more_read, more_written, more_cached, more_kept, more_cost = astuple(other)
        return Spent(
            input_tokens=read if more_read is None else more_read + (read or 0),
            output_tokens=written if more_written is None else more_written + (written or 0),
            cache_read_tokens=cached if more_cached is None else more_cached + (cached or 0),
            cache_write_tokens=kept if more_kept is None else more_kept + (kept or 0),
            cost=cost if more_cost is None else more_cost + (cost or 0),
        )


def add_spent(first: Spent | None, second: Spent | None) -> Spent | None:
    return second if first is None else first if second is None else first + second


def spent_beyond(total: Spent | None, counted: Spent | None) -> Spent | None:
    """Gives the part of `total` that `counted` does not cover, if there is any."""
    known = asdict(counted or Spent())
    beyond = {
        name: figure - (known[name] or 0)
        for name, figure in asdict(total or Spent()).items()
        if figure is not None and (known[name] is None or figure > known[name])
    }
    return Spent(**beyond) if beyond else None
