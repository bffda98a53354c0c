"""What the models and tools of all the generated scenarios have in common."""

import asyncio
import random
from collections.abc import Awaitable, Callable, Sequence

from retinue.agent_loop.wording import SUMMARISE
from retinue.backends.base import BackendError
from retinue.protocol import Reply, Request
from retinue.runs.context import current_run
from retinue.runs.run import Run
from retinue.testing.scripted import Scripted
from retinue.testing.simulator.loop import any_moment
from retinue.transcript.history import size_of
from retinue.transcript.reading import encode

_CHARACTERS_PER_TOKEN = 3
_ASKS_FOR_A_SUMMARY = SUMMARISE.partition("{")[0]


def this_run() -> Run:
    run = current_run()
    assert run is not None
    return run


async def pause(choose: random.Random, name: str, delays: Sequence[float]) -> None:
    """Waits not at all, until some later step, or for a while."""
    draw = choose.random()
    if draw > 0.75:
        await asyncio.sleep(choose.choice(delays))
    if 0.3 < draw < 0.9:
        await any_moment(name)


class Narrow(Scripted):
    """A model with `room` for so many characters, beside instructions and tools.

    Unless it `is_told`, only a refusal shows that.
    """

    context_window: int | None = None

    def __init__(
        self,
        reply: Callable[[Request], Awaitable[Reply]],
        summarise: Callable[[], Awaitable[Reply]],
        room: int,
        is_told: bool,
    ) -> None:
        async def reply_if_it_fits(request: Request) -> Reply:
            if request.messages[0].content.startswith(_ASKS_FOR_A_SUMMARY):
                return await summarise()
            instructions = sum(size_of(each) for each in request.messages if each.role == "system")
            if is_told:
                tokens = (instructions + len(encode(request.tools)) + room) // _CHARACTERS_PER_TOKEN
                self.context_window = max(tokens, self.context_window or 0)  # agents differ in their tools
            if sum(map(size_of, request.messages)) - instructions > room:
                raise BackendError("the request is too long", kind="overflow")
            return await reply(request)

        super().__init__(reply_if_it_fits)
