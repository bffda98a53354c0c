import asyncio

import pytest

from retinue import AgentLoop, Budget
from retinue.backends import BackendError
from retinue.protocol import Reply, Spent

from support.harness import Model, events_of, now, of_type, virtual_time
from support.tenants import service, worker

pytestmark = pytest.mark.guarantee("model.outage")


class Provider:
    """Answers, except for `seconds` after `break_for`. It takes no weak reference."""

    __slots__ = ("attempts", "error", "until")
    name = "provider"

    def __init__(self, **error):
        self.error, self.until, self.attempts = {"kind": "transient", **error}, 0, 0

    def break_for(self, seconds):
        self.until = now() + seconds
        return self

    async def complete(self, request, on_text):
        self.attempts += 1
        if now() < self.until:
            raise BackendError("provider is away", **self.error)
        return Reply("back")


async def known(**error):
    provider = Provider(**error)
    await AgentLoop([provider]).run("go").result
    return provider


@pytest.mark.parametrize("seconds", [10, 18, 3500])
@pytest.mark.parametrize("kind", ["transient", "rate-limit"])
@virtual_time
async def test_a_run_waits_and_says_so_and_the_wait_is_not_work(system, seconds, kind):
    provider = (await known(kind=kind)).break_for(seconds)
    run = AgentLoop([provider], budget=Budget(max_seconds=9)).run("go")
    states, result = of_type(await events_of(run), "state"), await run.result
    assert result.text == "back"
    assert seconds <= result.seconds < seconds * 1.5 + 5 and provider.attempts < 100
    assert (states[0].state, states[0].awaiting) == ("waiting", ("provider is away",))
    assert states[-1].state == "working"


@pytest.mark.parametrize(("options", "seconds"), [({}, 3600), ({"outage_timeout": 90}, 90)])
@virtual_time
async def test_it_fails_once_the_outage_outlasts_the_timeout(system, options, seconds):
    result = await AgentLoop([(await known()).break_for(9999)], **options).run("go").result
    assert (result.reason, result.detail) == ("model-error", "provider is away")
    assert result.seconds == pytest.approx(seconds, abs=1)


@virtual_time
async def test_a_server_that_says_it_is_overloaded_is_waited_for_from_the_first_request(system):
    assert (await AgentLoop([Provider(down=True).break_for(60)]).run("go").result).text == "back"


@virtual_time
async def test_an_address_that_has_never_answered_fails_at_once(system):
    result = await AgentLoop([Provider().break_for(60)]).run("go").result
    assert result.reason == "model-error" and result.seconds < 10


@pytest.mark.parametrize(
    "error",
    [{"down": False}, {"spent": Spent(output_tokens=9)}, {"retry_after": 4000}, {"kind": "permanent"}],
)
@virtual_time
async def test_what_waiting_will_not_cure_is_no_outage(system, error):
    result = await AgentLoop([(await known(**error)).break_for(60)]).run("go").result
    assert result.reason == "model-error" and result.seconds < 10


@virtual_time
async def test_the_wait_can_be_stopped(system):
    run = AgentLoop([(await known()).break_for(9999)]).run("go")
    system.loop.call_later(500, run.cancel)
    result = await run.result
    assert (result.outcome, round(result.seconds)) == ("cancelled", 500)


@virtual_time
async def test_a_parent_outlasts_its_background_childs_outage(system):
    began = now()

    def turn(request):
        if request.messages[-1].content == "job" and now() < began + 3000:
            return BackendError("away", kind="transient")
        return "found" if request.messages[-1].content == "job" else request.messages[-1].content

    async with service(Model(worker("job", run_in_background=True), *[turn] * 200), system) as host:
        result = await host.run("go").result
    assert result.outcome == "completed" and "found" in result.text


@virtual_time
async def test_a_dead_first_model_is_passed_over_and_probed_now_and_then(system):
    dead, spare = Provider().break_for(100), Model()

    async def ask():
        return (await AgentLoop([dead, spare]).run("go").result).text

    assert [await ask() for _ in range(12)] == ["done"] * 12 and dead.attempts == 5
    await asyncio.sleep(40)
    assert await asyncio.gather(ask(), ask()) == ["done"] * 2 and dead.attempts == 6
    await asyncio.sleep(100)
    assert [await ask(), await ask()] == ["back"] * 2
