"""Cost, from a given price or the list that ships inside genai-prices. Nothing is fetched."""

import math
from collections.abc import Sequence
from decimal import Decimal
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from retinue.backends.loading import load_aside
from retinue.backends.settings import ConfigurationError, Settings
from retinue.protocol import Spent

if TYPE_CHECKING:
    from genai_prices.types import PriceCalculation

_RATE_NAMES = ("input_mtok", "output_mtok", "cache_read_mtok", "cache_write_mtok")


class Rates(NamedTuple):
    """US dollars for a million tokens. Cached tokens with no rate of their own cost as much as input."""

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
    """One model's price at one endpoint, looked up once."""

    def __init__(self, settings: Settings, model: str) -> None:
        self.given: Rates | None = None
        self._settings = settings
        self._model = model

    @property
    def known(self) -> bool:
        return self.given is not None or self._listing is not None

    @property
    def context_window(self) -> int | None:
        listing: PriceCalculation | None = vars(self).get("_listing")
        return listing.model.context_window if listing else None

    async def load(self) -> None:
        """Reading the list takes most of a second, which must not hold up the event loop."""
        if "_listing" not in vars(self):
            await load_aside(lambda: self._listing)

    def cost(self, spent: Spent) -> float | None:
        if spent.total_tokens is None:
            return None
        if rates := self.given or self._flat_rates:
            return rates.cost(spent)
        if (listing := self._listing) is None:
            return None
        from genai_prices import Usage

        try:
            usage = Usage(
                input_tokens=spent.input_tokens,
                output_tokens=spent.output_tokens,
                cache_read_tokens=spent.cache_read_tokens,
                cache_write_tokens=spent.cache_write_tokens,
            )
            return float(listing.model.calc_price(usage, listing.provider).total_price)
        except ValueError:  # Figures that contradict each other must not cost the caller its reply.
            return None

    @cached_property
    def _flat_rates(self) -> Rates | None:
        """The library's own sum is slow, so it gets only the prices that have tiers or dates."""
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
        service = self._settings.service
        if not service.hosted:
            return None
        from genai_prices import Usage, calc_price

        # An endpoint that is not listed may be a gateway to the provider whose protocol it speaks.
        for url in (self._settings.shown_url, service.default_url):
            try:
                return calc_price(Usage(), self._model, provider_api_url=url)
            except LookupError:
                continue
        return None
