"""What binds a conversation is stored with it, and what cannot be stored keeps it from running without."""

import asyncio
from decimal import Decimal

import msgspec
import pydantic
import pytest

from retinue import AgentType, Approve, Budget, Deny, Hooks, Tools, current_run
from retinue.protocol import Reply, Spent, ToolCall
from retinue.stores.base import StoreUnreachable

from support.coded import led_by
from support.harness import Model, call, forever, virtual_time
from support.projects import Cast, Pause, agent, send
from support.replicas import Replicas, Shop, visit
from support.restarts import WORKER, paid, standstill

options = pytest.mark.guarantee("durable.options")
closed = pytest.mark.guarantee("durable.closed")
recheck = pytest.mark.guarantee("durable.recheck")


async def interrupted(replicas, act=lambda chat: chat.send("go"), **given):
    async with replicas.make() as host:
        await visit(host, act, **given)
        await standstill()


@options
@virtual_time
async def test_rules_budget_and_instructions_bind_after_a_bare_resume(system):
    shop, model = Shop(), Model(forever, *[paid(call("pay", amount=n), 1000) for n in range(50)])
    async with Replicas(system, model, **shop.options | {"allow": ["pay"]}) as replicas:
        await interrupted(
            replicas, deny=["pay"], budget=Budget(max_total_tokens=3000), instructions="Be brief."
        )
        (run,) = await (await replicas.host()).resume_all()
        result = await run.result
    assert (shop.paid, result.reason, result.spent.total_tokens) == ([], "budget-exhausted", 3000)
    assert model.seen("system")[0].content.startswith("Be brief.")


@options
@pytest.mark.parametrize("where", ["the same host", "another host"])
@pytest.mark.parametrize(
    "given", [{"deny": ["pay"]}, {"budget": Budget(max_total_tokens=250)}], ids=["deny", "budget"]
)
@virtual_time
async def test_options_given_later_bind_a_child_from_its_next_step(system, where, given):
    shop, pause = Shop(), Pause(paid(call("pay", amount=2)))
    cast = Cast(
        paid(agent("job", "worker")), job=[paid(call("pay", amount=1)), pause, paid(call("pay", amount=3))]
    )
    async with Replicas(system, cast, **shop.options | {"allow": ["pay"]}) as replicas:
        host = await replicas.host()
        run = host.conversation(id="c").send("go")
        await pause.reached.wait()
        await visit(host if where == "the same host" else await replicas.host(), lambda chat: None, **given)
        await standstill()
        pause.releasing()(None)
        await run.result
    assert shop.paid == [1]


@options
@virtual_time
async def test_an_option_that_is_not_given_stays_and_an_empty_one_clears(system):
    shop = Shop()
    model = Model(*[turn for n in (1, 2, 3) for turn in (call("pay", amount=n), "done")])
    async with Replicas(system, model, **shop.options | {"allow": ["pay"]}) as replicas:
        for given in ({"deny": ["pay"]}, {"instructions": "Other."}, {"deny": []}):
            async with replicas.make() as host:
                await visit(host, lambda chat: chat.send("go").result, **given)
    assert shop.paid == [3]


@options
@pytest.mark.parametrize("rules", ["pay", "build, pay", ["pay"], {"pay"}], ids=str)
@pytest.mark.parametrize("is_prepared", [False, True])
@virtual_time
async def test_a_conversation_reads_rules_in_every_form_that_a_host_does(system, rules, is_prepared):
    shop, model = Shop(), Model(call("pay", amount=1), "done", call("pay", amount=2))
    async with Replicas(system, model, **shop.options | {"on_permission": None}) as replicas:
        for given in ({"allow": rules}, {"deny": rules}):
            async with replicas.make(
                prepare=(lambda id, given=given: given) if is_prepared else None
            ) as host:
                await visit(host, lambda chat: chat.send("go").result, **{} if is_prepared else given)
    assert shop.paid == [1]


@options
@virtual_time
async def test_a_budget_in_decimals_is_kept_and_stored(system):
    model = Model(*[Reply("", (call("pay", amount=n),), Spent(output_tokens=1, cost=0.25)) for n in range(9)])
    async with Replicas(system, model, **Shop().options | {"allow": ["pay"]}) as replicas:
        for given in ({"budget": Budget(max_cost=Decimal("0.5"))}, {}):
            async with replicas.make() as host:
                result = await visit(host, lambda chat: chat.send("go").result, **given)
            assert (result.reason, result.spent.cost) == ("budget-exhausted", 0.5)


@options
@pytest.mark.parametrize("is_told", [False, True])
@pytest.mark.parametrize("is_entered", [False, True])
@virtual_time
async def test_options_are_not_lost_with_a_claim_that_has_lapsed(system, is_told, is_entered):
    shop, model = Shop(), Model("done", call("pay"))
    async with Replicas(system, model, **shop.options | {"allow": ["pay"]}) as replicas:
        host = await replicas.host()
        await host.conversation(id="c", instructions="Be brief.").send("go").result
        replicas.store.expire(tell=is_told)
        chat = host.conversation(id="c", deny=["pay"])
        if is_entered:
            await chat.__aenter__()
            chat = (await replicas.host()).conversation(id="c")
        await asyncio.sleep(1)
        assert (await chat.send("pay").result).outcome == "completed"
    assert shop.paid == []


@options
@virtual_time
async def test_entering_waits_until_new_options_are_stored(system):
    shop, model = Shop(), Model(forever, call("pay"))
    async with Replicas(system, model, **shop.options | {"allow": ["pay"]}) as replicas:
        host = await replicas.host()
        host.conversation(id="c").send("go")
        await standstill()
        await host.conversation(id="c", deny=["pay"]).__aenter__()
        replicas.store = replicas.store.after_a_crash()
        (run,) = await (await replicas.host()).resume_all()
        assert (await run.result).outcome == "completed"
    assert shop.paid == []


@options
@virtual_time
async def test_options_whose_post_has_failed_go_with_the_next_message(system, monkeypatch):
    def away(*arguments, **how):
        raise StoreUnreachable("away")

    shop, model = Shop(), Model("done", call("pay"))
    async with Replicas(system, model, **shop.options | {"allow": ["pay"]}) as replicas:
        host = await replicas.host()
        await visit(host, lambda chat: chat.send("go").result, instructions="Be brief.")
        chat = host.conversation(id="c", deny=["pay"])
        with monkeypatch.context() as outage:
            outage.setattr(replicas.store, "post", away)
            assert (await chat.send("pay", key="k").result).reason == "transcript-error"
        assert (await chat.send("pay", key="k").result).outcome == "completed"
    assert shop.paid == []


class Even(msgspec.Struct):
    n: int

    def __post_init__(self):
        if self.n % 2:
            raise ValueError("odd")


class Checked(pydantic.BaseModel):
    n: int

    @pydantic.field_validator("n")
    @classmethod
    def is_even(cls, n):
        return Even(n).n


class Plain(pydantic.BaseModel):
    n: int


@closed
@pytest.mark.parametrize("need", ["deps", "model", "struct", "pydantic"])
@virtual_time
async def test_a_host_that_lacks_a_need_runs_nothing_and_one_that_has_it_goes_on(system, need):
    def answer(request):
        seen.append(current_run().deps)
        return '{"n": 2}'

    seen, model, hosts_own = [], Model(forever, answer), Model()
    output = {"struct": Even, "pydantic": Checked}.get(need)
    given = {"deps": {"deps": "the database"}, "model": {"model": model}}.get(need, {})
    async with Replicas(system, hosts_own if need == "model" else model) as replicas:
        await interrupted(replicas, lambda chat: chat.run("go", output=output), **given)
        lacking = await replicas.host()
        assert await lacking.resume_all() == []
        status = await visit(lacking, lambda chat: chat.status())
        assert (status.state, {"deps": "deps", "model": "backend"}.get(need, "output") in status.reason) == (
            "blocked",
            True,
        )
        assert (await visit(lacking, lambda chat: chat.resume().result)).reason == "blocked"
        assert (len(model.requests), hosts_own.requests) == (1, [])
        await standstill()
        (run,) = await (await replicas.host(prepare=lambda id: given | {"output": output})).resume_all()
        result = await run.result
    assert (result.outcome, seen) == ("completed", [given.get("deps")])
    assert result.output == (output and output(n=2))


@closed
@virtual_time
async def test_a_type_with_no_checks_in_code_is_no_need(system):
    async with Replicas(system, Model(forever, '{"n": "x"}', '{"n": 1}')) as replicas:
        await interrupted(replicas, lambda chat: chat.run("go", output=Plain))
        (run,) = await (await replicas.host()).resume_all()
        assert (await run.result).output == {"n": 1}


@options
@pytest.mark.parametrize(
    "act", [lambda chat: chat.send("go"), lambda chat: chat.run("go")], ids=["send", "run"]
)
@virtual_time
async def test_a_conversations_type_of_answer_binds_its_runs_on_any_host(system, act):
    async with Replicas(system, Model('{"n": 1}', "Two.", '{"n": 2}', '{"n": 3}')) as replicas:
        first, second = await replicas.host(), await replicas.host()
        assert (await visit(first, lambda chat: act(chat).result, output=Plain)).output == Plain(n=1)
        assert (await visit(second, lambda chat: act(chat).result)).output == {"n": 2}
        await visit(first, lambda chat: None, output=Checked)
        assert (await visit(second, lambda chat: act(chat).result)).reason == "blocked"
        assert (await visit(second, lambda chat: chat.run("go", output=Plain).result)).output == Plain(n=3)


@options
@pytest.mark.parametrize("is_prepared", [False, True])
@virtual_time
async def test_an_answer_has_its_type_though_the_run_has_slept_or_moved(system, is_prepared):
    async with Replicas(system, Model(call("pay"), '{"n": 1}'), **Shop().options) as replicas:
        await replicas.host(worker=True)
        host = await replicas.host(prepare=(lambda id: {"output": Plain}) if is_prepared else None)
        async with host.conversation(id="c", output=None if is_prepared else Plain) as chat:
            run = chat.send("go")
            await asyncio.sleep(5)
            await chat.answer((await chat.prompts())[0].id, "once")
            assert (await run.result).output == Plain(n=1)


@options
@virtual_time
async def test_a_message_that_is_sent_again_gives_its_typed_answer_again(system):
    async with Replicas(system, Model('{"n": 1}', '{"n": 2}')) as replicas:
        chat = (await replicas.host()).conversation(id="c", output=Plain)
        assert [(await chat.send("go", key=key).result).output.n for key in "aba"] == [1, 2, 1]


@options
@pytest.mark.parametrize("usual", [None, list[int]])
@pytest.mark.parametrize("output", [Plain, Checked])
@pytest.mark.parametrize("is_worker", [False, True])
@virtual_time
async def test_a_run_keeps_its_own_type_of_answer_through_a_sleep(system, usual, output, is_worker):
    async with Replicas(system, Model(call("pay"), '{"n": 2}'), **Shop().options) as replicas:
        chat = (await replicas.host(worker=is_worker)).conversation(id="c", output=usual)
        run = chat.run("go", output=output)
        await asyncio.sleep(5)
        await chat.answer((await chat.prompts())[0].id, "once")
        async with asyncio.timeout(60):
            assert (await run.result).output == output(n=2)


@options
@virtual_time
async def test_a_main_agent_has_its_type_of_answer_and_the_conversations_instructions(system):
    model = Model(call("pay"), "Two.", '{"n": 2}')
    agents = [AgentType("main", "Counts.", instructions="Count.", output=Checked)]
    async with Replicas(system, model, agents=agents, main_agent="main", **Shop().options) as replicas:
        chat = (await replicas.host()).conversation(id="c", instructions="Be brief.")
        run = chat.send("go")
        await asyncio.sleep(5)
        await chat.answer((await chat.prompts())[0].id, "once")
        assert (await run.result).output == Checked(n=2)
    assert model.seen("system")[0].content.startswith("Count.\n\nBe brief.")


async def assert_it_waits_for_the_first_host(system, start, own, changes, named):
    shop = Shop()
    async with Replicas(system, Cast(start, job=[call("pay")]), **shop.options | own) as replicas:
        await interrupted(replicas)
        lacking = await replicas.host(**changes)
        assert await lacking.resume_all() == []
        assert named in (await visit(lacking, lambda chat: chat.status())).reason
        (prompt,) = await visit(lacking, lambda chat: chat.prompts())
        assert await visit(lacking, lambda chat: chat.answer(prompt.id, "once"))
        await replicas.host(worker=True)
        await standstill()
        assert (shop.paid, (await visit(lacking, lambda chat: chat.status())).state) == ([1], "idle")


@closed
@pytest.mark.parametrize(
    ("changes", "named"),
    [({"agents": [AgentType("other", "Another.")]}, "'worker'"), ({"tools": None, "allow": []}, "'pay'")],
)
@virtual_time
async def test_an_open_approval_outlasts_a_host_that_lacks_its_agent_or_tool(system, changes, named):
    await assert_it_waits_for_the_first_host(system, agent("job", "worker"), {}, changes, named)


async def _lead(run, prompt):
    return (await run.delegate("worker", "job")).text


async def _pay(run, prompt):
    return (await run.call("pay")).content


_CODED_WORKER = {"agents": [AgentType("worker", "Pays.", code=_pay)]}
_CONFINED = {"agents": [WORKER, AgentType("lead", "Leads.", tools=["Agent"])], "main_agent": "lead"}
_TASK = call("task", **{"agent-type": "worker", "prompt": "job"})


@closed
@pytest.mark.parametrize(
    ("start", "own", "changes", "named"),
    [
        (agent("job", "worker"), _CONFINED, {"main_agent": None}, "the main agent 'lead'"),
        ("unused", led_by(_lead), {"main_agent": None}, "the main agent 'lead'"),
        (agent("job", "worker"), {}, led_by(_lead), "a main agent that is a model"),
        (agent("job", "worker"), {}, {"dialect": "task"}, "the dialect 'agent'"),
        ("unused", led_by(_lead), {"dialect": "task"}, "the dialect 'agent'"),
        (_TASK, {"dialect": "task"}, {"dialect": "agent"}, "the dialect 'task'"),
        (_TASK, {"dialect": "task", "background": True}, {"background": False}, "background=True"),
        (_TASK, {"dialect": "task"}, {"background": True}, "background=False"),
        (agent("job", "worker"), _CONFINED, led_by(_lead), "a main agent that is a model"),
        ("unused", led_by(_lead), _CONFINED, "a main agent that is code"),
        (agent("job", "worker"), {}, {"max_depth": 0}, "a max_depth of 1"),
        (agent("job", "worker"), {}, _CODED_WORKER, "'worker' that is a model"),
        (agent("job", "worker"), _CODED_WORKER, {"agents": [WORKER]}, "'worker' that is code"),
    ],
)
@virtual_time
async def test_a_run_waits_for_a_host_that_has_its_main_agent_and_its_way_to_delegate(
    system, start, own, changes, named
):
    await assert_it_waits_for_the_first_host(system, start, own, changes, named)


async def approved_under(replicas, reply="once", **changes):
    """The prompts that were answered, one after the other, under a new host."""
    await interrupted(replicas)
    chat, prompts = (await replicas.host(**changes)).conversation(id="c"), []
    run = chat.resume()
    await standstill()
    while not run.result.done():
        prompts += await chat.prompts()
        assert await chat.answer(prompts[-1].id, reply)
        await standstill()
    return prompts


@recheck
@pytest.mark.parametrize("guard", ["hook", "rule"])
@virtual_time
async def test_an_approved_call_meets_the_guards_of_a_later_deploy(system, guard):
    shop, seen = Shop(), []
    hooks = Hooks(before_tool=lambda call: seen.append(call.name) or Deny("Not any more."))
    async with Replicas(system, Model(call("pay")), **shop.options) as replicas:
        await approved_under(replicas, **{"hooks": hooks} if guard == "hook" else {"deny": ["pay"]})
    assert (shop.paid, seen) == ([], ["pay"] if guard == "hook" else [])


@recheck
@pytest.mark.parametrize("change", ["nothing", "parameters", "rewriting"])
@virtual_time
async def test_the_person_is_asked_again_only_if_the_call_would_now_mean_something_else(system, change):
    async def pay(amount: int = 1, currency: str = "EUR") -> str:
        """Pays."""
        shop.paid.append(amount)
        return "paid"

    shop = Shop()
    changes = {
        "parameters": {"tools": Tools(pay), "allow": []},
        "rewriting": {"hooks": Hooks(before_tool=lambda call: ToolCall(call.id, "pay", '{"amount": 9}'))},
    }
    async with Replicas(system, Model(call("pay", amount=5)), **shop.options) as replicas:
        prompts = await approved_under(replicas, **changes.get(change, {}))
    assert (len(prompts), shop.paid) == {"nothing": (1, [5]), "parameters": (2, [5]), "rewriting": (2, [9])}[
        change
    ]


@recheck
@pytest.mark.parametrize(("root", "times"), [("first", 1), ("link", 1), ("second", 2)])
@virtual_time
async def test_the_person_is_asked_again_if_an_edit_would_land_in_another_root(system, tmp_path, root, times):
    for name in "first", "second":
        (tmp_path / name).mkdir()
    (tmp_path / "link").symlink_to("first")
    model = Model(call("write_file", path="a.txt", content="x"))
    options = Shop().options | {"workspace": True, "root": tmp_path / "first"}
    async with Replicas(system, model, **options) as replicas:
        assert len(await approved_under(replicas, root=tmp_path / root)) == times
    assert (tmp_path / root / "a.txt").read_text() == "x"


@recheck
@pytest.mark.parametrize(("amount", "paid_out"), [(3, [3]), (666, [])])
@virtual_time
async def test_an_edited_call_passes_the_hooks_again(system, amount, paid_out):
    shop, ended = Shop(), []
    hooks = Hooks(
        before_tool=lambda call: Deny("Too much.") if "666" in call.arguments else None,
        after_tool=lambda call, result: ended.append(call.arguments),
    )
    async with Replicas(system, Model(call("pay", amount=5)), hooks=hooks, **shop.options) as replicas:
        assert len(await approved_under(replicas, Approve({"amount": amount}))) == 1
    assert (shop.paid, ended) == (paid_out, [f'{{"amount":{amount}}}'])


@recheck
@virtual_time
async def test_an_edited_call_passes_the_rules_again(system, tmp_path):
    model = Model(call("write_file", path="a.txt", content="x"))
    options = {"workspace": True, "root": tmp_path, "deny": ["Edit(./b.txt)"]}
    async with Replicas(
        system, model, on_permission=lambda _: Approve({"path": "b.txt", "content": "x"}), **options
    ) as replicas:
        result = await visit(await replicas.host(), lambda chat: chat.send("go").result)
    assert ([denial.reason for denial in result.denials], list(tmp_path.iterdir())) == (
        ["a rule denies it"],
        [],
    )


@virtual_time
async def test_arguments_that_are_no_object_are_refused_and_leave_the_prompt_open(system):
    async with Replicas(system, Model(call("pay")), **Shop().options) as replicas:
        chat = (await replicas.host()).conversation(id="c")
        chat.send("go")
        await asyncio.sleep(1)
        (prompt,) = await chat.prompts()
        with pytest.raises(ValueError, match="one JSON object"):
            await chat.answer(prompt.id, Approve("[1]"))
        assert await chat.prompts() == [prompt]


@options
@virtual_time
async def test_a_message_does_not_continue_an_agent_whose_type_is_denied_by_now(system):
    model = Cast(agent("work", "clerk"), "Done.", send("clerk-1"), "Done.")
    async with Replicas(system, model, agents=[AgentType("clerk", "Works.")]) as replicas:
        host = await replicas.host()
        async with host.conversation(id="c") as chat:
            await chat.run("go").result
        async with host.conversation(id="c", deny=["Agent(clerk)"]) as chat:
            await chat.run("again").result
            (refusal,) = [each for each in chat.messages if each.is_error]
    assert "rules forbid" in refusal.content


def _redirect(call):
    return msgspec.structs.replace(call, arguments=call.arguments.replace("retired", "worker"))


_SMALL = {"toolset": "small"}


@pytest.mark.guarantee("durable.resume")
@pytest.mark.parametrize(
    ("start", "own", "changes"),
    [
        (call("agent", prompt="job"), _SMALL, {}),
        (call("agent", prompt="job"), _SMALL, {"toolset": "full"}),
        (call("task", prompt="job"), _SMALL | {"dialect": "task"}, {}),
        (agent("job", "retired"), {"hooks": Hooks(before_tool=_redirect), "deny": ["Agent(retired)"]}, {}),
    ],
    ids=["small", "small and then full", "small task", "hook"],
)
@virtual_time
async def test_a_call_that_was_rewritten_finds_its_child_again_after_a_restart(system, start, own, changes):
    shop, cast = Shop(), Cast(start, job=[call("pay"), "It is paid."])
    async with Replicas(system, cast, **shop.options | own) as replicas:
        await approved_under(replicas, **changes)
    assert shop.paid == [1]
    assert "It is paid." in cast.results()[0].content
