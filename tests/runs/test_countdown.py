"""Deadlines of one length share a timer of the event loop, and each still has its own time."""

import asyncio

from retinue.runs.countdown import Countdown

from support.harness import virtual_time


def start(seconds, expired):
    loop = asyncio.get_running_loop()
    return Countdown(loop).start(seconds, lambda: expired.append(round(loop.time(), 6)))


async def test_many_deadlines_of_one_length_set_one_timer_which_ends_with_the_last(monkeypatch):
    loop, timers = asyncio.get_running_loop(), []
    call_at = loop.call_at
    monkeypatch.setattr(
        loop, "call_at", lambda *args, **named: timers.append(call_at(*args, **named)) or timers[-1]
    )
    for _ in range(100):
        start(600, []).cancel()
    assert len(timers) == 1
    await asyncio.sleep(0)
    assert timers[0].cancelled()


@virtual_time
async def test_each_expires_at_its_own_time(system):
    began, expired = asyncio.get_running_loop().time(), []
    cancelled, postponed, paused, restarted = (start(10, expired) for _ in range(4))
    await asyncio.sleep(1)
    start(10, expired)
    cancelled.cancel()
    await asyncio.sleep(1)
    postponed.postpone(10)
    restarted.start(3, lambda: expired.append(asyncio.get_running_loop().time()))
    with paused:
        await asyncio.sleep(20)
    await asyncio.sleep(60)
    assert [round(each - began, 3) for each in expired] == [5, 11, 12, 30]
