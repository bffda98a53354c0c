"""Test your own `spawn`, tools and prompts under many orderings: `pytest examples/simulated_test.py`."""

import asyncio

import pytest

from retinue import AgentLoop, AgentType, Child, Subagents, Tools
from retinue.protocol import ToolCall
from retinue.testing import Scripted, any_moment, explore, simulate


async def parent_model(request):
    if len(request.messages) == 1:
        return [ToolCall("1", "task", '{"agent-type": "deployer", "prompt": "Ship it."}')]
    return request.messages[-1].content


async def child_model(request):
    return [ToolCall("1", "deploy")] if len(request.messages) == 1 else "Shipped."


async def a_cancel_leaves_no_lock_behind(system):
    locks = set()

    async def deploy() -> str:
        """Deploy the service."""
        locks.add("production")
        try:
            await asyncio.sleep(600)  # virtual time, so it costs nothing
            return "deployed"
        finally:
            locks.remove("production")

    def spawn(spec):
        return Child(AgentLoop([Scripted(child_model)], provider=Tools(deploy)).run(spec.prompt))

    subagents = Subagents(system, types=[AgentType("deployer", "Deploys.")], spawn=spawn)
    run = AgentLoop([Scripted(parent_model)], provider=subagents).run("Deploy.")
    await any_moment("the user cancels")
    run.cancel()
    await run.drained
    assert (await run.result).outcome == "cancelled"
    assert not locks


@pytest.mark.parametrize("seed", range(20))
def test_some_orderings(seed):
    simulate(a_cancel_leaves_no_lock_behind, seed=seed)


def test_every_ordering():
    assert explore(a_cancel_leaves_no_lock_behind).finished


if __name__ == "__main__":
    raise SystemExit(pytest.main([__file__, "-q", "-p", "no:cacheprovider"]))
