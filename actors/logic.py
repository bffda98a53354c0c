"""What the four actors have in common: a message comes in, state changes, messages go out.

Nothing here or in a subclass reads a clock, draws a random number or does I/O, so pykka and the
simulator can host the very same classes.
"""

import traceback
import typing
from collections import defaultdict
from collections.abc import Callable
from typing import Any, ClassVar

from retinue.protocol.codec import encode_message
from retinue.protocol.messages import ActorMessage, Address, Fault, Purge
from retinue.protocol.text import describe

Outbox = dict[Address, list[ActorMessage]]


class Logic:
    """Each `on_...` method handles the message types that its `message` parameter is annotated with."""

    address: ClassVar[Address]
    purge_goes_to: ClassVar[Address]
    handlers: ClassVar[dict[type, Callable[[Any, Any], None]]]

    def __init_subclass__(cls) -> None:
        cls.handlers = {}
        for name in dir(cls):
            if name.startswith("on_"):
                handler = getattr(cls, name)
                annotation = handler.__annotations__["message"]
                cls.handlers.update(dict.fromkeys(typing.get_args(annotation) or [annotation], handler))

    def __init__(self) -> None:
        self._outbox: Outbox = defaultdict(list)

    def receive(self, message: ActorMessage) -> None:
        try:
            self.handlers[type(message)](self, message)
        except BaseException as error:  # pykka answers a BaseException by stopping every actor in the process
            purge = message if type(message) is Purge else None
            details = encode_message(message), describe(error), traceback.format_exc()
            self.tell("host", Fault(message.scope, self.address, *details, purge))
        if type(message) is Purge:
            self.tell(self.purge_goes_to, message)

    def tell(self, receiver: Address, message: ActorMessage) -> None:
        self._outbox[receiver].append(message)

    def take_outbox(self) -> Outbox:
        outbox, self._outbox = self._outbox, defaultdict(list)
        return outbox

    def is_empty(self) -> bool:
        """Whether no state is left."""
        raise NotImplementedError
