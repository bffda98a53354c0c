"""The simulator runs a fleet: generated scenarios, and a user's own."""

import asyncio

import pytest

from retinue import Host, Later, Tools, current_run
from retinue.protocol import ToolCall
from retinue.system.handle import core_of
from retinue.testing import Scripted, Trace, Violation, simulate_fleet
from retinue.testing.scenarios.served import served
from retinue.testing.simulator.fleet import FAULTS, Fleet
from retinue.testing.simulator.world import VirtualWorld

THINGS = [
    "is sent to",
    "is cancelled",
    "is stopped",
    "is erased",
    "are read",
    "another replies to prompt",
    "another replies to s",
    "is well again",
]


@pytest.mark.guarantee("fleet.anywhere")
def test_the_fixed_seeds_break_no_rule_and_cover_every_fault_and_act():
    stories = ""
    for seed in range(40):
        fleet = served(seed)
        fleet.run()
        stories += "\n".join(what for *_, what in core_of(fleet.trace) if isinstance(what, str))
    assert [thing for thing in [f"is {fault}" for fault in FAULTS] + THINGS if thing not in stories] == []


@pytest.mark.sweep
@pytest.mark.timeout(300)
def test_further_seeds_break_no_rule():
    for seed in range(40, 300):
        served(seed).run()


def test_a_seed_fixes_the_whole_story():
    def story(seed):
        fleet = served(seed)
        fleet.run()
        return fleet.trace.story()

    assert all(story(seed) == story(seed) for seed in range(5))


def shop(charges, *, with_key=True, waits=None):
    """An order whose payment is confirmed after `waits` seconds, or with none never."""

    async def charge() -> Later:
        """Charge the card."""
        charges.append(current_run().call_key)
        return Later(timeout=waits, default="Confirmed.")

    async def model(request):
        await asyncio.sleep(1)
        return "Done." if request.messages[-1].role == "tool" else [ToolCall("", "charge", "{}")]

    def replica(system, store, version):
        options = {"workspace": False, "tools": Tools(charge), "allow": ["charge"]}
        return Host(Scripted(model), system=system, store=store, worker=True, **options)

    async def order(host):
        async with host.conversation(id="order", keep_running=True) as chat:
            run = chat.send("Pay.", key="request-1" if with_key else None)
        return await run.result

    async def scenario(request):
        return (await request(order)).text

    return scenario, replica


def test_a_user_finds_what_a_retried_request_does_twice():
    def charges_twice(seed, with_key):
        simulate_fleet(*shop(charges := [], with_key=with_key, waits=5), seed=seed, hosts=2)
        return len(charges) > 1

    assert any(charges_twice(seed, with_key=False) for seed in range(300))
    assert not any(charges_twice(seed, with_key=True) for seed in range(30))


def test_a_request_that_waits_inside_its_chat_ends():
    async def order(host):
        async with host.conversation(id="order", keep_running=True) as chat:
            return await chat.send("Pay.", key="request-1").result

    for seed in range(60):
        fleet = Fleet(
            lambda request: request(order), shop([], waits=0)[1], VirtualWorld(seed, max_steps=50_000), 3, 2
        )
        assert fleet.run().text == "Done."


def test_a_wait_of_a_month_takes_few_steps():
    trace = Trace()
    assert simulate_fleet(*shop([], waits=30 * 86400), faults=0, trace=trace) == "Done."
    assert 30 * 86400 < core_of(trace)[-1][0] < 40 * 86400


def test_a_wait_that_nothing_ends_is_a_deadlock():
    with pytest.raises(Violation, match=r"system\.no-deadlock"):
        simulate_fleet(*shop([]), faults=0)


@pytest.mark.parametrize("where", ["the scenario", "a request", "a replica"])
def test_the_users_own_error_comes_out_with_the_seed(where):
    def fail(*_):
        raise KeyError(where)

    async def scenario(request):
        await (fail() if where == "the scenario" else request(fail))

    with pytest.raises(KeyError, match=where) as caught:
        simulate_fleet(scenario, fail if where == "a replica" else shop([])[1], seed=7)
    assert "seed=7" in caught.value.__notes__[0]


@pytest.mark.parametrize(("name", "count"), [("hosts", 0), ("hosts", "2"), ("faults", -1), ("faults", 1.5)])
def test_a_count_that_is_none_is_refused(name, count):
    with pytest.raises(ValueError, match=name):
        simulate_fleet(*shop([]), **{name: count})
