import asyncio
import itertools

import pytest

from retinue import AgentLoop
from retinue.backends import BackendError
from retinue.protocol import Reply

from support.harness import Model, events_of, forever, now, of_type, virtual_time

pytestmark = pytest.mark.guarantee("loop.retry")


class Failing:
    def __init__(self, name="failing", **error):
        self.name, self.error, self.times = name, {"kind": "transient", **error}, []

    async def complete(self, request, on_text):
        self.times.append(now())
        raise BackendError(f"{self.name} is down", **self.error)

    @property
    def pauses(self):
        return [later - earlier for earlier, later in itertools.pairwise(self.times)]


class Dripping:
    name = "dripping"

    def __init__(self, piece, gaps):
        self.piece, self.gaps = piece, gaps

    async def complete(self, request, on_text):
        for gap in self.gaps:
            await asyncio.sleep(gap)
            on_text(self.piece)
        return Reply("at last")


@virtual_time
async def test_back_off_doubles_with_jitter_up_to_a_ceiling(system):
    first, second = Failing(), Failing()
    await AgentLoop([first, second], max_retries=9).run("go").result
    ceilings = [0.5, 1, 2, 4, 8, 16, 30, 30, 30]
    assert all(top / 2 <= pause <= top for pause, top in zip(first.pauses, ceilings, strict=True))
    assert first.pauses != pytest.approx(second.pauses)


@pytest.mark.parametrize("kind", ["transient", "rate-limit"])
@virtual_time
async def test_retry_after_is_honoured(system, kind):
    backend = Failing(kind=kind, retry_after=40)
    await AgentLoop([backend]).run("go").result
    assert len(backend.pauses) == 4 and all(40 <= pause <= 50 for pause in backend.pauses)


@pytest.mark.parametrize(
    ("error", "attempts"),
    [({}, 5), ({"kind": "permanent"}, 1), ({"kind": "rate-limit", "retry_after": 3600}, 1)],
)
@virtual_time
async def test_then_the_next_backend_is_tried(system, error, attempts):
    backend = Failing(**error)
    result = await AgentLoop([backend, Model("spare")]).run("go").result
    assert (result.text, len(backend.times)) == ("spare", attempts)
    assert result.seconds < 10


@virtual_time
async def test_when_every_backend_fails_each_is_named(system):
    result = await AgentLoop([Failing("first"), Failing("second")], max_retries=0).run("go").result
    assert (result.outcome, result.reason) == ("failed", "model-error")
    assert "first is down" in result.detail and "second is down" in result.detail


@virtual_time
async def test_a_long_outage_can_be_sat_out(system):
    model = Model(*[BackendError("down", kind="transient") for _ in range(1100)])
    assert (await AgentLoop([model], max_retries=10_000).run("go").result).text == "done"


@pytest.mark.parametrize("piece", ["word ", ""])
@virtual_time
async def test_the_timeout_is_for_silence_not_length(system, piece):
    result = await AgentLoop([Dripping(piece, [599] * 10)], max_retries=0).run("go").result
    assert result.text == "at last"


@virtual_time
async def test_silence_fails_the_attempt_and_its_tokens_are_discarded(system):
    run = AgentLoop([Dripping("lost", [50, 601]), Model("spare")], max_retries=1).run("go")
    events = await events_of(run)
    ends = of_type(events, "request-ended")
    assert [end.discarded for end in ends] == [True, True, False]
    assert "silent for 600 s" in ends[0].error
    assert events[-1].text == "spare"
    assert (await run.result).seconds == pytest.approx(2 * 650, abs=1)


@pytest.mark.parametrize("at", [5, 10, 10.1])
@virtual_time
async def test_a_cancel_is_never_taken_for_silence_and_ends_the_back_off(system, at):
    model = Model(forever, forever)
    run = AgentLoop([model], request_timeout=10).run("go")
    system.loop.call_later(at, run.cancel)
    result = await run.result
    assert (result.outcome, len(model.requests)) == ("cancelled", 1)
    assert result.seconds == pytest.approx(at, abs=0.05)


@virtual_time
async def test_a_cancel_in_the_moment_of_a_timeout_is_not_retried(system):
    async def silent(request):
        try:
            await forever()
        finally:
            run.cancel()

    run = AgentLoop([Model(silent)], max_retries=0).run("go")
    assert (await run.result).outcome == "cancelled"
