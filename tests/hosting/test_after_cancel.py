"""What a parent knows in the run after one that was cancelled."""

import pytest

from retinue import Host

from support.projects import Cast, Pause, background


@pytest.mark.parametrize("prompt", [None, "Is it done?"])
async def test_the_parent_hears_once_that_its_background_agent_was_stopped(tmp_path, prompt):
    working = Pause()
    cast = Cast(background("a"), working.after("It is under way."), "It was stopped.", "Yes.", a=[working])
    async with Host(cast, root=tmp_path) as host, host.conversation() as chat:
        run = chat.run("go")
        async for event in run.events():
            if getattr(event, "state", None) == "waiting":
                run.cancel()
        assert (await chat.run(prompt).result).text == "It was stopped."
        await chat.run("Really?").result
    assert [each.origin.agent_id for each in cast.root.seen("user") if each.origin] == ["general-purpose-1"]
