"""Actor messages as JSON, for the report of a fault."""

import json

import msgspec

from retinue.protocol.messages import ActorMessage


def encode_message(message: ActorMessage) -> str:
    # Unlike msgspec's, this encoder takes lone surrogates and infinite graces.
    return json.dumps(msgspec.to_builtins(message), separators=(",", ":"))
