"""Cost, from a given price or the list that ships inside genai-prices. Nothing is fetched."""

import math
from collections.abc import Mapping, Sequence
from decimal import Decimal
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from msgspec.structs import asdict, replace

from retinue.backends.loading import load_aside
from retinue.backends.settings import ConfigurationError
from retinue.protocol import Spent

if TYPE_CHECKING:
    from genai_prices.types import PriceCalculation

_KEPT_FOR_OUTPUT = 128_000  # tokens of a large GPT's window, which its input may not use
_RATE_NAMES = ("input_mtok", "output_mtok", "cache_read_mtok", "cache_write_mtok")


class Rates(NamedTuple):
    """These are US dollars for a million tokens. Cached tokens with no rate cost as much as input."""

    input: float
    output: float
    cache_read: float | None = None
    cache_write: float | None = None

    @classmethod
    def given(cls, price: Sequence[float]) -> "Rates":
        figures = price if isinstance(price, list | tuple) else ()
        if not 2 <= len(figures) <= 4 or not all(
            isinstance(each, int | float) and 0 <= each < math.inf for each in figures
        ):
            raise ConfigurationError(
                "set the price to US dollars for a million tokens: input, output, "
                "and optionally cache reads and cache writes, as in (3, 15)"
            )
        return cls(*figures)

    def cost(self, spent: Spent) -> float | None:
        plain, total = spent.input_tokens or 0, (spent.output_tokens or 0) * self.output
        for tokens, rate in (
            (spent.cache_read_tokens, self.cache_read),
            (spent.cache_write_tokens, self.cache_write),
        ):
            if tokens and rate is not None:
                plain, total = plain - tokens, total + tokens * rate
        return (total + plain * self.input) / 1e6 if plain >= 0 and total >= 0 else None


class Price:
    """This is one model's price at one endpoint, looked up once in the first of `lists` that has it."""

    def __init__(self, model: str, lists: Sequence[Mapping[str, Any]]) -> None:
        self.given: Rates | None = None
        self._model, self._lists = model, lists

    @property
    def known(self) -> bool:
        return self.given is not None or self._listing is not None

    @property
    def context_window(self) -> int | None:
        listing: PriceCalculation | None = vars(self).get("_listing")
        window = listing.model.context_window if listing else None
        if listing and window and window >= 400_000 and listing.model.id.startswith(("gpt-5", "gpt-6")):
            return window - _KEPT_FOR_OUTPUT
        return window

    async def load(self) -> None:
        """Reads the price list on another thread, since that takes most of a second."""
        if "_listing" not in vars(self):
            await load_aside(lambda: self._listing)

    def with_cost(self, spent: Spent | None) -> Spent | None:
        """Adds the cost, unless the provider has given its own. Gives `None` if nothing was reported."""
        if spent is None or spent == Spent():
            return None
        return spent if spent.cost is not None else replace(spent, cost=self.cost(spent))

    def cost(self, spent: Spent) -> float | None:
        if spent.total_tokens is None:
            return None
        if rates := self.given or self._flat_rates:
            return rates.cost(spent)
        if (listing := self._listing) is None:
            return None
        from genai_prices import Usage

        tokens = {name: count for name, count in asdict(spent).items() if name != "cost"}
        try:
            return float(listing.model.calc_price(Usage(**tokens), listing.provider).total_price)
        except ValueError:  # Figures that contradict each other must not cost the caller its reply.
            return None

    @cached_property
    def _flat_rates(self) -> Rates | None:
        """Gives a price that has no tiers or dates, which spares the library's own slow sum."""
        if self._listing is None or isinstance(prices := self._listing.model.prices, list):
            return None
        listed = [getattr(prices, name) for name in _RATE_NAMES]
        if (
            prices.requests_kcount
            or None in listed[:2]
            or not all(isinstance(x, Decimal | None) for x in listed)
        ):
            return None
        plain_input, output, *cached = listed
        return Rates(float(plain_input), float(output), *(None if x is None else float(x) for x in cached))

    @cached_property
    def _listing(self) -> "PriceCalculation | None":
        if not self._lists:
            return None
        from genai_prices import Usage, calc_price

        for where in self._lists:
            try:
                return calc_price(Usage(), self._model, **where)
            except LookupError:
                continue
        return None
