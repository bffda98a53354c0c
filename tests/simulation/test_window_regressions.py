"""Bugs that small windows showed, each reduced to a scenario of its own."""

import re

from retinue import AgentLoop, Session, Tools
from retinue.backends import BackendError
from retinue.protocol import Message, ToolCall
from retinue.system.handle import core_of
from retinue.testing import Scripted, simulate


def size(request):
    return sum(len(message.content) for message in request.messages)


def test_a_summary_is_cut_when_the_window_turns_out_smaller_than_it():
    async def model(request):
        if size(request) > 2000:
            raise BackendError("too long", kind="overflow")
        return "Fine."

    async def scenario(system):
        loop = AgentLoop([Scripted(model)], compact=lambda messages: "word " * 5000)
        past = [Message("user", "long " * 8000), Message("assistant", "Yes."), Message("user", "Go on.")]
        return (await loop.run(past).result).text

    assert simulate(scenario) == "Fine."


def test_what_was_set_aside_unread_is_still_pointed_to_after_a_further_shortening():
    seen = []

    def look(n: int) -> str:
        """Look."""
        return f"finding {n} " + "word " * 200

    async def model(request):
        seen.append("\n".join(message.content for message in request.messages))
        if len(seen) == 2:
            raise BackendError("down")
        calls = [ToolCall(f"c{n}", "look", f'{{"n": {n}}}') for n in range(30)]
        return calls if len(seen) == 1 else "Fine."

    async def scenario(system):
        session = Session()
        loop = AgentLoop([Scripted(model)], provider=Tools(look), session=session, context_window=1500)
        assert (await loop.run("Look.").result).reason == "model-error"
        await loop.run("long " * 2000).result
        files = re.findall(r"result-\w+\.txt", seen[-1])
        return b"".join(core_of(session).writer.blob(name) for name in files)

    assert b"finding 29" in simulate(scenario)
    assert "that you have not read" in seen[1]
