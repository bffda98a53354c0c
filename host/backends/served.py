"""What the backends that ask a server have in common: a price, and errors that are safe to show."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator

from msgspec.structs import replace

from retinue.backends.base import BackendError
from retinue.backends.prices import Price
from retinue.backends.request.omissions import Omissions
from retinue.protocol import Reply, Request
from retinue.protocol.text import one_line

_LONGEST_MESSAGE = 500


class ServedBackend(ABC):
    """A subclass's error says only what the server did, as in "answered 404", and this adds the rest."""

    _server_name: str
    _price: Price
    _omissions: Omissions

    @property
    def priced(self) -> bool:
        """Whether this model has a given or listed price. A provider may report cost even without."""
        return self._price.known

    @property
    def context_window(self) -> int | None:
        """Gives the window in tokens, if the price list has it. That is read at the first request."""
        return self._price.context_window

    async def complete(self, request: Request, on_text: Callable[[str], None]) -> Reply:
        async def send(request: Request) -> Reply:
            with self._finished_errors():
                reply = await self._send(request, on_text)
            return replace(reply, spent=self._price.with_cost(reply.spent))

        await self._price.load()
        return await self._omissions.send(request, send)

    @abstractmethod
    async def _send(self, request: Request, on_text: Callable[[str], None]) -> Reply: ...

    @abstractmethod
    def _without_secrets(self, text: str) -> str: ...

    @contextlib.contextmanager
    def _finished_errors(self) -> Iterator[None]:
        """Gives an error its cost and the server's name, and takes the secrets out of it."""
        try:
            yield
        except BackendError as error:
            message = self._without_secrets(f"{self._server_name} {error}")
            error.args, error.spent = (
                (one_line(message, _LONGEST_MESSAGE),),
                self._price.with_cost(error.spent),
            )
            raise
