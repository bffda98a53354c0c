"""The application's code fails the same way whatever it raises, also when what it awaits is cancelled."""

import asyncio

import pytest

from retinue import Hooks, Tools

from support.coded import led_by
from support.harness import Model, call, virtual_time
from support.projects import agent
from support.replicas import Replicas

pytestmark = pytest.mark.guarantee("tenant.stray")


async def awaits_what_is_cancelled(*_):
    (future := asyncio.get_running_loop().create_future()).cancel()
    await future


async def exits(*_):
    raise SystemExit(1)


async def pay() -> str:
    """Pays."""
    return "paid"


faults = pytest.mark.parametrize("fault", [awaits_what_is_cancelled, exits])


async def outcome(system, model, **options):
    """Gives the result, and what the root's last call gave."""
    async with Replicas(system, model, tools=Tools(pay), **options) as replicas:
        host = await replicas.host()
        async with asyncio.timeout(100), host.conversation(id="c") as chat:
            result = await chat.send("Go.").result
            await chat.status()
            return result, next((each for each in reversed(chat.messages) if each.role == "tool"), None)


@faults
@virtual_time
async def test_a_prompt_that_fails_denies_its_call(system, fault):
    result, told = await outcome(system, Model(call("pay"), "Done."), on_permission=fault)
    assert result.text == "Done."
    assert told.content.startswith("Permission denied")


@faults
@pytest.mark.parametrize("hook", ["before_tool", "after_tool"])
@virtual_time
async def test_a_hook_that_fails_denies_only_what_it_guards(system, fault, hook):
    model, hooks = Model(call("pay"), "Done."), Hooks(**{hook: fault})
    result, told = await outcome(system, model, allow=["pay"], hooks=hooks)
    assert result.text == "Done."
    assert f"the {hook} hook failed" in told.content


@faults
@virtual_time
async def test_a_parent_hears_of_a_failed_child_whose_hook_fails_too(system, fault):
    model = Model(agent("Work.", "worker"), OSError("down"), "Done.")
    result, told = await outcome(system, model, hooks=Hooks(child_ended=fault))
    assert result.text == "Done."
    assert "the child_ended hook failed" in told.content


@faults
@pytest.mark.parametrize("place", ["model", "code", "prepare"])
@virtual_time
async def test_a_run_that_nobody_cancelled_has_failed(system, fault, place):
    options = {"model": {}, "code": led_by(fault), "prepare": {"prepare": fault}}[place]
    result, _ = await outcome(system, Model(fault), **options)
    assert result.outcome == "failed"
    assert ("SystemExit" if fault is exits else "CancelledError") in result.detail


@virtual_time
async def test_a_timeout_inside_prepare_is_not_taken_for_its_limit(system):
    def prepare(id):
        raise TimeoutError("the directory is slow")

    result, _ = await outcome(system, Model(), prepare=prepare)
    assert result.detail == "TimeoutError: the directory is slow"
