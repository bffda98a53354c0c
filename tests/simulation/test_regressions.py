"""Bugs that generated scenarios found, each reduced to a scenario of its own."""

import asyncio
import contextlib

import pytest

from retinue import Catalog, Child, CompletionBus, Host, Run, Tools, current_run
from retinue.agent_loop.parking import take_arrivals
from retinue.protocol import ToolResult
from retinue.protocol import messages as m
from retinue.system.handle import core_of
from retinue.system.port import SystemFailure
from retinue.testing import any_moment, explore, settle, simulate
from retinue.testing.scenarios.stage import CountingSession, Stage
from retinue.testing.simulator.sabotage import HANDLER_FAULTS
from retinue.testing.simulator.simulation import Simulation
from retinue.testing.simulator.world import VirtualWorld
from retinue.tools.approvals import BrokerQueue

from support.aimed import Aimed
from support.harness import call, forever, virtual_time, wait
from support.projects import Cast, agent
from support.replicas import Replicas
from support.restarts import Lives, paid

SEEDS = range(60)


async def answers():
    return "answer"


def one_child(stage, child, *, background, then_wait=False, **options):
    """A loop whose model starts one child."""
    turns = [[stage.task("job")], *([[stage.wait("worker-1")]] if then_wait else [])]

    async def script(run, messages):
        return turns.pop(0) if turns else "done"

    def spawn(spec):
        return Child(Run.start(child, system=stage.system))

    subagents = stage.subagents(spawn, background=background, **options)
    return stage.loop(script, provider=subagents, bus=CompletionBus(stage.system) if background else None)


def sabotaged(scenario, sabotage, seeds=SEEDS, latency=0):
    """Runs every seed, and requires that the harm was done in some."""
    hits = 0
    for seed in seeds:
        aimed = sabotage()
        Simulation(scenario, VirtualWorld(seed), latency, sabotage=aimed).run()
        hits += aimed.hit
    assert hits


def test_a_second_cancelled_run_does_not_drop_the_first_runs_answer():
    async def scenario(system):
        stage, may_end = Stage(system), asyncio.Event()

        async def child():
            await may_end.wait()
            return "answer"

        loop = one_child(stage, child, background=True)
        first = loop.run("go")
        await settle()
        may_end.set()
        await any_moment("both runs are cancelled")
        first.cancel()
        loop.run("again").cancel()
        await stage.finish()

    assert explore(scenario).finished


def test_an_answer_that_is_put_back_and_then_waited_for_is_heard_once():
    async def scenario(system):
        stage, bus, may_end = Stage(system), CompletionBus(system), asyncio.Event()

        async def child():
            await may_end.wait()
            return "answer"

        async def script(run, messages):
            if len(messages) == 1:
                return [stage.task("job")]
            if may_end.is_set():
                return "done"
            may_end.set()
            await settle()
            drain = asyncio.ensure_future(take_arrivals(core_of(run)))
            await asyncio.sleep(0)
            drain.cancel()
            await settle()
            return [stage.wait("worker-1")]

        subagents = stage.subagents(lambda spec: Child(Run.start(child, system=system)), background=True)
        assert (await stage.loop(script, provider=subagents, bus=bus).run("go").result).text == "done"
        await stage.finish()
        assert len(stage.facts.put_back) == 1
        assert [each.role for each in stage.messages if each.body == "answer"] == ["tool"]

    for seed in SEEDS:
        simulate(scenario, seed=seed)


@virtual_time
async def test_a_long_answer_is_cut_in_the_same_place_when_a_later_process_waits_for_it(system):
    cast = Cast(agent("job", "worker"), "Done.", wait("worker-1"), "Done.", job=["word " * 5000])
    async with Replicas(system, cast) as replicas:
        for _ in range(2):
            async with replicas.make() as host, host.conversation(id="c") as chat:
                await chat.run("go").result
    first, second = (each.content for each in chat.messages if each.role == "tool")
    assert "excerpt" in first
    assert first == second


def test_a_message_is_not_swallowed_by_a_continuation_that_is_queued(tmp_path):
    async def scenario(system):
        stage = Stage(system)

        def start(prompt, background):
            return stage.call(
                "agent", {"description": "job", "prompt": prompt, "run_in_background": background}
            )

        def send():
            return stage.call("send_message", {"to": "general-purpose-1", "message": "more"})

        turns = [[start("quick", False)], [start("slow", True)], [send(), send()]]

        heard = []

        async def script(run, messages):
            if run.agent_id == "general-purpose-1":
                heard[:] = [message for message in messages if message.content.endswith("more")]
            if run.parent and messages[-1].content == "slow":
                await asyncio.sleep(10)
            return turns.pop(0) if turns and not run.parent else "done"

        host = Host(stage.model(script), root=tmp_path, catalog=Catalog(), system=system, max_live=1)
        async with host, host.conversation(session=CountingSession()) as chat:
            await chat.run("go").drained
            return len(heard)

    for seed in SEEDS:
        assert simulate(scenario, seed=seed) == 2


def test_an_answer_is_not_said_twice_when_its_withdrawal_dies_with_the_bus():
    async def scenario(system):
        stage = Stage(system)

        async def child():
            await asyncio.sleep(1)
            return "answer"

        one_child(stage, child, background=True, then_wait=True).run("go")
        await stage.finish()

    sabotaged(scenario, lambda: Aimed("bus", m.Settle, "dies", when=lambda settle: settle.collected))


def test_an_answer_is_not_said_twice_when_the_bus_dies_during_a_purge():
    async def scenario(system):
        stage = Stage(system)
        one_child(stage, asyncio.Event().wait, background=True).run("go")
        await stage.finish()

    def fault_then_death():
        fault = Aimed("composer", m.Started, "raises at once")
        return Aimed("bus", m.Settle, "dies", fault, when=lambda settle: settle.collected)

    sabotaged(scenario, fault_then_death, range(150))


@pytest.mark.parametrize("kind", [m.ClosePool, m.CloseScope])
@pytest.mark.parametrize("harms", [["raises at once"], ["dies"], ["raises at once", "dies"]], ids=", ".join)
def test_the_last_word_on_a_scope_is_said_again_if_it_is_lost(kind, harms):
    async def scenario(system):
        stage = Stage(system)
        one_child(stage, answers, background=False).run("go")
        await stage.finish()

    def sabotage():
        first = Aimed("composer", kind, harms[0])
        if not harms[1:]:
            return first
        # An actor repeats a `ClosePool` itself, and the host follows a lost `CloseScope` with a purge.
        again = Aimed("composer", m.Purge, harms[1], first)
        return Aimed("supervisor", kind, harms[1], first) if kind is m.ClosePool else again

    sabotaged(scenario, sabotage, range(5))


def test_a_wedged_childs_slot_goes_though_its_drained_dies_with_the_supervisor():
    async def scenario(system):
        stage = Stage(system)

        async def child():
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.Event().wait()
            await asyncio.sleep(100)

        run = one_child(stage, child, background=False).run("go")
        await settle()
        run.cancel()
        await stage.finish()

    sabotaged(scenario, lambda: Aimed("supervisor", m.Drained, "dies"), range(5))


def test_a_cancelled_question_is_not_put_back_for_the_next_run():
    async def scenario(system):
        stage = Stage(system)
        loop = one_child(stage, stage.ask, background=True)
        await loop.run("go").result
        loop.run("again")
        await stage.finish()

    sabotaged(scenario, lambda: Aimed("bus", m.Push, "raises at its end"), range(200))


def test_a_question_goes_though_its_sweep_dies_with_the_broker_after_the_scope_closed():
    async def scenario(system):
        stage = Stage(system)
        one_child(stage, stage.ask, background=False).run("go")
        await stage.finish()

    sabotaged(scenario, lambda: Aimed("broker", m.Sweep, "dies"), range(150))


def test_a_second_fault_does_not_displace_the_purge_that_names_the_bus():
    async def scenario(system):
        stage = Stage(system)
        one_child(stage, answers, background=True).run("go")
        await stage.finish()

    def two_faults_then_death():
        first = Aimed("composer", m.OpenScope, "raises at its end")
        second = Aimed("composer", m.Batch, "raises at its end", first)
        return Aimed("bus", m.Disown, "dies", second)

    sabotaged(scenario, two_faults_then_death, range(150))


def test_a_message_taken_as_an_answer_is_not_sent_again_when_its_scope_fails(tmp_path):
    async def scenario(system):
        stage = Stage(system)
        turns = [
            [stage.call("agent", {"description": "job", "prompt": "job"})],
            [stage.call("send_message", {"to": "general-purpose-1", "message": "to the left"})],
        ]
        outcomes = []

        async def script(run, messages):
            if run.parent and messages[-1].content == "job":
                run.ask_parent("Which way?").add_done_callback(
                    lambda asked: outcomes.append(asked.get().action)
                )
                await asyncio.sleep(10)
            return turns.pop(0) if turns and not run.parent else "done"

        host = Host(stage.model(script), root=tmp_path, catalog=Catalog(), system=system)
        async with host, host.conversation(session=CountingSession()) as chat:
            await chat.run("go").drained
            history = chat.session.child("general-purpose-1").messages()
        assert outcomes.count("accept") + sum("to the left" in message.content for message in history) <= 1

    sabotaged(scenario, lambda: Aimed("broker", m.Offer, "raises at its end"), range(150))


def test_an_answer_in_a_dead_composers_mailbox_goes_to_the_next_run():
    async def scenario(system):
        stage = Stage(system)

        async def child():
            await asyncio.sleep(1)
            return "answer"

        one_child(stage, child, background=True).run("go")
        await stage.finish()

    sabotaged(scenario, lambda: Aimed("composer", m.Ended, "dies"), range(20))


def test_an_answer_that_a_call_carried_is_not_put_back_after_its_withdrawal_failed():
    async def scenario(system):
        stage = Stage(system)
        loop = one_child(stage, asyncio.Event().wait, background=True)
        await loop.run("go").result
        loop.run("again")
        await stage.finish()

    def two_faults():
        first = Aimed("composer", m.Started, "raises at once")
        return Aimed("bus", m.Settle, "raises at once", first, when=lambda settle: settle.collected)

    sabotaged(scenario, two_faults, range(100))


@pytest.mark.parametrize(
    "second",
    [
        ("bus", m.OpenOperation, "raises as it sends"),
        ("bus", m.Relay, "raises at once"),
        ("supervisor", m.OperationOpened, "raises at once"),
        ("supervisor", m.OperationOpened, "dies"),
    ],
    ids=lambda second: f"{second[0]} {second[2]} on {second[1].__name__}",
)
@pytest.mark.parametrize("latency", [0, 1])
def test_an_operation_that_opens_as_its_scope_fails_is_closed_in_spite_of_a_second_fault(second, latency):
    async def scenario(system):
        stage = Stage(system)
        await one_child(stage, answers, background=True).run("go").result
        await stage.finish()

    def two_faults():
        return Aimed(*second, Aimed("composer", m.Batch, "raises at its end"))

    sabotaged(scenario, two_faults, range(100), latency)


def test_an_operation_closes_though_the_bus_fails_on_it_as_its_scope_closes():
    async def scenario(system):
        stage = Stage(system)
        run = one_child(stage, asyncio.Event().wait, background=True).run("go")
        await any_moment("the parent is cancelled")
        run.cancel()
        await stage.finish()

    sabotaged(scenario, lambda: Aimed("bus", m.Settle, "raises at once"), range(150), latency=1)


def test_a_scope_does_not_close_ahead_of_the_news_that_its_childs_end_was_dropped():
    async def scenario(system):
        stage = Stage(system)
        run = one_child(stage, answers, background=True).run("go")
        await any_moment("the parent is cancelled")
        run.cancel()
        await stage.finish()

    sabotaged(scenario, lambda: Aimed("composer", m.Ended, "raises as it sends"), range(300))


def test_a_childs_end_is_heard_though_its_failed_scope_closes_ahead_of_the_purge():
    async def scenario(system):
        stage = Stage(system)
        one_child(stage, asyncio.Event().wait, background=True, drain_grace=1).run("go")
        await stage.finish()

    sabotaged(scenario, lambda: Aimed("composer", m.Started, "raises at once"), range(300), latency=1)


def test_a_wrappers_own_result_for_an_abandoned_call_does_not_pass_for_the_childs_answer():
    class Impatient:
        def __init__(self, inner):
            self.tools_for_llm, self._inner = inner.tools_for_llm, inner

        async def execute_tool_calls(self, calls):
            with contextlib.suppress(TimeoutError):
                return await asyncio.wait_for(self._inner.execute_tool_calls(calls), 1)
            return [ToolResult(call.id, "Too slow.", True) for call in calls]

    async def scenario(system):
        stage = Stage(system)
        turns = [[stage.task("quick"), stage.task("slow")]]

        async def script(run, messages):
            return turns.pop(0) if turns else "done"

        def spawn(spec):
            return Child(Run.start(answers if spec.prompt == "quick" else asyncio.Event().wait))

        loop = stage.loop(script, provider=Impatient(stage.subagents(spawn)))
        await loop.run("go").drained
        # With an origin, a resume would take the answer as delivered.
        results = [(each.content, each.origin) for each in loop.messages if each.role == "tool"]
        assert results == [("Too slow.", None)] * 2

    simulate(scenario)


def test_a_child_that_ends_during_a_later_run_is_not_billed_again():
    async def scenario(system):
        stage = Stage(system)

        async def child(run):
            stage.spend(run)
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.Event().wait()
            await asyncio.sleep(5)
            return "answer"

        async def script(run, messages):
            if len(messages) == 1:
                return [stage.task("job")]
            await asyncio.sleep(10)
            return "done"

        subagents = stage.subagents(lambda spec: Child(Run.start(child, system=system)))
        loop = stage.loop(script, provider=subagents, drain_grace=1)
        first = loop.run("go")
        await settle()
        first.cancel()
        later = [await loop.run(prompt).result for prompt in ("again", "once more")]
        return [result.spent.total_tokens for result in (first.result.get(), *later)]

    assert simulate(scenario) == [2, 1, 1]


def test_a_child_that_outlives_two_runs_is_settled_once():
    async def scenario(system):
        stage = Stage(system)

        async def child():
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.Event().wait()
            await asyncio.sleep(5)
            return "answer"

        async def script(run, messages):
            return [stage.task("job")] if len(messages) == 1 else "done"

        subagents = stage.subagents(lambda spec: Child(Run.start(child, system=system)))
        loop = stage.loop(script, provider=subagents, drain_grace=1)
        first = loop.run("go")
        await settle()
        first.cancel()
        for prompt in ("again", "once more"):
            await loop.run(prompt).drained
        await first.drained
        await stage.finish()
        return [each.content for each in loop.messages if "interrupted" in each.content]

    assert simulate(scenario) == []


@pytest.mark.guarantee("cancel.cascade")
def test_a_waiting_child_whose_own_child_is_stopped_first_does_not_pass_for_finished():
    """The cancel reaches the grandchild at its next step, and the child only through the supervisor."""

    async def scenario(system):
        stage, runs, may_answer = Stage(system), {}, asyncio.Event()

        async def script(run, messages):
            if run.agent_id == "worker-2":
                await may_answer.wait()
                return "the answer"
            return [stage.task("job")] if len(messages) == 1 else "I am waiting."

        def start():
            return stage.loop(script, provider=subagents, bus=CompletionBus(system)).run("go")

        def spawn(spec):
            runs[spec.agent_id] = start()
            return Child(runs[spec.agent_id])

        subagents = stage.subagents(spawn, background=True)
        root = start()
        await settle()
        may_answer.set()
        root.cancel()
        await root.drained
        return runs["worker-1"].result.get().outcome

    assert {simulate(scenario, seed=seed) for seed in SEEDS} == {"cancelled"}


@pytest.mark.guarantee("durable.resume")
def test_an_interim_result_names_no_child_that_is_not_yet_on_record():
    """A crash would lose that child. Its admission and the result reach the host by different roads."""

    async def scenario(system):
        stage, spawned, named = Stage(system), [], []

        async def asks(run):
            return await stage.ask(run)

        async def script(run, messages):
            turn = sum(message.role == "assistant" for message in messages)
            if turn == 2:
                named.append(("worker-2" in messages[-1].content, len(spawned)))
            return [stage.task(f"job {turn}")] if turn < 2 else "done"

        def spawn(spec):
            spawned.append(spec)
            return Child(Run.start(asks, system=system))

        await stage.loop(script, provider=stage.subagents(spawn)).run("go").drained
        return named

    assert {each for seed in SEEDS for each in simulate(scenario, seed=seed)} == {(True, 2)}


@pytest.mark.parametrize("after", [0.15, 0.25, 0.35])
@virtual_time
async def test_a_child_that_is_stopped_as_it_resumes_keeps_its_spend_and_its_work(system, after):
    class Slow(Tools):
        async def tools_for_llm(self):
            await asyncio.sleep(0.1)
            return await super().tools_for_llm()

    cast = Cast(agent("job", "worker"), forever, job=[paid(call("nothing")), forever, forever])
    async with Lives(system, cast, tools=Slow()) as lives:
        lives.chat.run("go")
        chat = await lives.restart()
        chat.resume()
        await asyncio.sleep(after)
        assert await chat.stop("worker-1")
        result = await lives.resumed()
        assert "did nothing" not in lives.heard()
        assert result.spent.input_tokens == 100


def test_a_call_does_not_unpark_if_the_composer_failed_to_say_that_it_parked():
    async def scenario(system):
        stage = Stage(system)

        async def child():
            await any_moment("the child ends")
            return "answer"

        one_child(stage, child, background=True, then_wait=True).run("go")
        await stage.finish()

    def is_a_wait(batch):
        return isinstance(batch.calls[0], m.Wait)

    sabotaged(scenario, lambda: Aimed("composer", m.Batch, "raises as it sends", when=is_a_wait))


@pytest.mark.guarantee("agent.permissions")
@pytest.mark.parametrize("harm", HANDLER_FAULTS)
def test_a_fault_in_a_queue_of_prompts_strands_no_later_prompt_and_lets_no_two_be_put_at_once(harm):
    async def scenario(system):
        queue, being_put = BrokerQueue(core_of(system).port), []

        async def ask(number):
            await any_moment(f"prompt {number} opens")
            with contextlib.suppress(SystemFailure):
                async with queue.turn():
                    being_put.append(number)
                    await any_moment(f"prompt {number} is answered")
                    assert being_put == [number]
                    being_put.clear()

        await asyncio.gather(*map(ask, range(4)))

    sabotaged(scenario, lambda: Aimed("broker", m.QueuePrompt, harm))


def test_an_asker_is_let_go_though_the_bus_loses_the_news_that_its_question_was_cancelled():
    async def scenario(system):
        stage, asked = Stage(system), []

        async def child():
            asked.append(current_run().ask_parent("Which way?"))
            await asyncio.Event().wait()

        async def script(run, messages):
            return [stage.task("job")] if len(messages) == 1 else await thinking(messages)

        async def thinking(messages):
            if "Which way?" in messages[-1].content:
                await asyncio.Event().wait()
            return "Waiting."

        subagents = stage.subagents(lambda spec: Child(Run.start(child, system=system)), background=True)
        run = stage.loop(script, provider=subagents, bus=CompletionBus(system)).run("go")
        await asyncio.sleep(1)
        run.cancel()
        await stage.finish()
        assert [each.get().action for each in asked] == ["cancel"]

    def resolves(relay):
        return isinstance(relay.message, m.Resolved)

    sabotaged(scenario, lambda: Aimed("bus", m.Relay, "raises as it sends", when=resolves), range(150))
