"""Cost from the price list that ships inside genai-prices. Nothing is fetched."""

from functools import cached_property
from typing import TYPE_CHECKING

from retinue.backends.loading import load_aside
from retinue.backends.settings import Settings
from retinue.protocol import Spent

if TYPE_CHECKING:
    from genai_prices.types import PriceCalculation


class Price:
    """One model's price at one endpoint, looked up once."""

    def __init__(self, settings: Settings, model: str) -> None:
        self._settings = settings
        self._model = model

    @property
    def known(self) -> bool:
        return self._listing is not None

    async def load(self) -> None:
        """Reading the list takes most of a second, which must not hold up the event loop."""
        if "_listing" not in vars(self):
            await load_aside(lambda: self._listing)

    def cost(self, spent: Spent) -> float | None:
        listing = self._listing
        if listing is None or spent.total_tokens is None:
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
