"""Actor messages as JSON, to log an exchange and replay it."""

import functools
import operator

import msgspec

from retinue.protocol import messages
from retinue.protocol.messages import ActorMessage


def encode_message(message: ActorMessage) -> str:
    return msgspec.json.encode(message).decode()


def decode_message(text: str) -> ActorMessage:
    return _decoder().decode(text)


@functools.cache
def _decoder() -> "msgspec.json.Decoder[ActorMessage]":
    kinds = [
        kind for kind in vars(messages).values() if isinstance(kind, type) and issubclass(kind, ActorMessage)
    ]
    return msgspec.json.Decoder(functools.reduce(operator.or_, kinds))
