import asyncio
import signal

import pytest

from retinue.cli import signals


@pytest.mark.parametrize(("echo_seconds", "code"), [(3600, 0), (0, 130)])
def test_a_second_signal_cancels_the_wait_unless_it_is_an_echo(monkeypatch, echo_seconds, code):
    monkeypatch.setattr(signals, "_ECHO_SECONDS", echo_seconds)
    interrupts, stops = signals.Interrupts(), []

    async def command():
        both_handled = asyncio.Event()
        interrupts.stop = lambda: stops.append("stop")
        asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, both_handled.set)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
            signal.raise_signal(number)
        await both_handled.wait()
        return 0

    assert (interrupts.run(command), stops) == (code, ["stop"])
