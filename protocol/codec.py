"""Actor messages as JSON, to log an exchange and replay it."""

import functools
import json
import operator
from typing import Any

import msgspec

from retinue.protocol import messages
from retinue.protocol.messages import ActorMessage


def encode_message(message: ActorMessage) -> str:
    # Unlike msgspec's, this encoder takes lone surrogates and infinite graces.
    return json.dumps(msgspec.to_builtins(message), separators=(",", ":"))


def decode_message(text: str) -> ActorMessage:
    message: ActorMessage = msgspec.convert(json.loads(text), _any_message())
    return message


@functools.cache
def _any_message() -> Any:
    kinds = [k for k in vars(messages).values() if isinstance(k, type) and issubclass(k, ActorMessage)]
    return functools.reduce(operator.or_, kinds)
