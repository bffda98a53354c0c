"""What the four actors have in common: a message comes in, state changes, messages go out.

Nothing here or in a subclass reads a clock, draws a random number or does I/O, so pykka and the
simulator can host the very same classes.
"""

import json
import traceback
from collections import defaultdict
from collections.abc import Callable
from typing import Any, ClassVar

import msgspec

from retinue.protocol.handlers import handlers_by_type
from retinue.protocol.messages import REPEATABLE, ActorMessage, Address, Fault, Purge
from retinue.protocol.text import describe

Outbox = dict[Address, list[ActorMessage]]


class Logic:
    """Each `on_...` method handles the message types that its `message` parameter is annotated with."""

    address: ClassVar[Address]
    purge_goes_to: ClassVar[tuple[Address, ...]] = ()
    handlers: ClassVar[dict[type, Callable[[Any, Any], None]]]

    def __init_subclass__(cls) -> None:
        cls.handlers = handlers_by_type(cls, "message")

    def __init__(self) -> None:
        self._outbox: Outbox = defaultdict(list)

    def receive(self, message: ActorMessage, is_retry: bool = False) -> None:
        try:
            self.handlers[type(message)](self, message)
        except BaseException as error:  # pykka answers a BaseException by stopping every actor in the process
            details = type(message).__name__, encode_message(message), describe(error), traceback.format_exc()
            self.tell("host", Fault(message.scope, self.address, *details))
            if self.may_retry(message) and not is_retry:
                self.receive(message, is_retry=True)
                return
        if type(message) is Purge:
            for receiver in self.purge_goes_to:
                self.tell(receiver, message)

    def may_retry(self, message: ActorMessage) -> bool:
        """Whether it does no harm to handle a message again, after its handler has raised."""
        return isinstance(message, REPEATABLE)

    def tell(self, receiver: Address, message: ActorMessage) -> None:
        self._outbox[receiver].append(message)

    def take_outbox(self) -> Outbox:
        outbox, self._outbox = self._outbox, defaultdict(list)
        return outbox

    def is_empty(self) -> bool:
        """Whether no state is left."""
        raise NotImplementedError


def encode_message(message: ActorMessage) -> str:
    # Unlike msgspec's, this encoder takes lone surrogates and infinite graces.
    return json.dumps(msgspec.to_builtins(message), separators=(",", ":"))
