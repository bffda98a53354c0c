"""Asking again without the part of a conversation that a server will not take.

Otherwise one picture, or one piece of old reasoning, would fail every later request.
"""

import re
from collections.abc import Awaitable, Callable, Collection, Iterator

from msgspec.structs import replace

from retinue.backends.base import Refused, tell
from retinue.backends.request.history import unseen
from retinue.protocol import Reply, Request
from retinue.protocol.attachments import PDF

_BAD_REASONING = re.compile(r"invalid_encrypted_content|signature.{0,30}thinking|thought.signature")
_BAD_REQUEST = (400, 404, 415, 422)
_REMEMBERED = 10_000


class Omissions:
    """Remembers what one model has refused, by the hash of each attachment or piece of reasoning."""

    def __init__(self) -> None:
        self._refused: set[int] = set()

    async def send(self, request: Request, send: Callable[[Request], Awaitable[Reply]]) -> Reply:
        if self._refused:
            request = _without(request, self._refused)
        try:
            return await send(request)
        except Refused as refusal:
            for suspects in _suspects(request, refusal):
                try:
                    reply = await send(_without(request, suspects))
                except Refused as again:
                    if again.kind != refusal.kind:
                        raise
                    continue
                self._refused = suspects | (self._refused if len(self._refused) < _REMEMBERED else set())
                tell(
                    "warning",
                    f"A request was sent again without the attachments or old reasoning in it: {refusal}",
                )
                return reply
            raise


def _suspects(request: Request, refusal: Refused) -> Iterator[set[int]]:
    """Guesses what was refused, least loss first. Servers word it in too many ways to go by that."""
    if refusal.down:  # the server is only busy, as when it names a limit on images for each minute
        return
    if _BAD_REASONING.search(str(refusal.body)):
        guesses = [{hash(each.provider_data) for each in request.messages if each.provider_data}]
    elif refusal.kind != "overflow" and (refusal.status in _BAD_REQUEST or "image" in str(refusal.body)):
        groups = [each.attachments for each in request.messages if each.attachments]
        guesses = [
            {hash(each) for group in groups for each in group if each.media_type == PDF},
            {hash(each) for group in groups[-1:] for each in group},
            {hash(each) for group in groups for each in group},
        ]
    else:
        return
    yield from (guess for place, guess in enumerate(guesses) if guess and guess not in guesses[:place])


def _without(request: Request, parts: Collection[int]) -> Request:
    messages = []
    for message in request.messages:
        if message.provider_data and hash(message.provider_data) in parts:
            message = replace(message, provider_data=None)
        messages.append(unseen(message, lambda attachment: hash(attachment) in parts))
    return replace(request, messages=tuple(messages))
