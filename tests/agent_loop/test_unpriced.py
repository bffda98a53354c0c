import pytest

from retinue import AgentLoop, AgentType, Budget
from retinue.protocol import Reply, Spent

from support.harness import Model, call, virtual_time
from support.tenants import service, worker

pytestmark = pytest.mark.guarantee("model.priced")
CAP = Budget(max_cost=0.01)


@pytest.mark.parametrize("spent", [None, Spent(input_tokens=10)])
@pytest.mark.parametrize("calls", [(), (call("again"),)])
@virtual_time
async def test_a_cost_cap_stops_a_model_with_no_price_and_says_how_to_give_one(system, spent, calls):
    model = Model(*[Reply("so far", calls, spent)] * 20, name="openai:home-made")
    model.free = False
    result = await AgentLoop([model], budget=CAP).run("go").result
    assert (result.reason, result.text, len(model.requests)) == ("budget-exhausted", "so far", 1)
    assert "openai:home-made has no known price" in result.detail and "--price" in result.detail


@virtual_time
async def test_a_child_with_no_price_stops_the_tree(system):
    parent = Model(Reply("", (worker("job"),), Spent(input_tokens=1, cost=0.001)))
    kind = AgentType(
        "worker", "Works.", model=Model(Reply("done", (), Spent(output_tokens=1)), name="unlisted")
    )
    async with service(parent, system, agents=[kind], budget=CAP) as host:
        result = await host.run("go").result
    assert "unlisted has no known price" in result.detail and len(parent.requests) == 1


@virtual_time
async def test_a_free_model_and_one_lost_usage_stop_nothing(system):
    model = Model(Reply("", (call("again"),), Spent(input_tokens=10, cost=0)), "done")
    model.free = False
    assert (await AgentLoop([model], budget=CAP).run("go").result).outcome == "completed"
