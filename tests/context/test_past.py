"""A conversation's past: what it costs, taking it back, and copying it."""

import gc
import tempfile

import pytest

from retinue import AgentLoop, Catalog, Host, Session
from retinue.hosting.conversations.looking import history_of
from retinue.protocol import Reply, Spent
from retinue.stores import Glance
from retinue.system.handle import core_of

from support.harness import Model, call, everywhere, one, subagents, task, virtual_time, wait
from support.memory import MemoryStore
from support.model_wire import check_pairs
from support.projects import agent, background, project, send, write
from support.tool_calls import Recorder
from support.windows import Windowed, is_child, text_of

guarantee = pytest.mark.guarantee


class Metered(MemoryStore):
    """Counts the bytes that are read from it."""

    fetched = 0

    def _metered(self, lines):
        for line in lines:
            self.fetched += len(line)
            yield line

    def read(self, *args):
        return self._metered(super().read(*args))

    def glance(self, conversation):
        glance = super().glance(conversation)
        return Glance(glance.mail, {log: self._metered(lines) for log, lines in glance.logs.items()})

    def read_back(self, *args):
        return self._metered(super().read_back(*args))


def delegating(request):
    last = request.messages[-1].content
    if is_child(request):
        return f"I was told: {[m.content.split()[-1] for m in request.messages if m.role == 'user']}"
    if last.startswith("Job"):
        return agent(last, name=last.replace(" ", "-"))
    if last.startswith("Tell"):
        return send(last.split()[1], "again")
    return wait(last.split()[1]) if last.startswith("Wait") else last[:300]


@pytest.mark.sweep
@guarantee("context.flat")
async def test_reopening_reads_and_holds_no_more_after_many_turns_and_reaches_the_first_agent():
    store, costs = Metered(), []
    async with Host(Windowed(12_000, delegating), store=store, workspace=False, catalog=Catalog([])) as host:
        for turns in (range(150), range(150, 750)):
            async with host.conversation(id="long") as chat:
                for turn in turns:
                    await chat.run(f"Job {turn}").result
                live = chat.messages
            store.fetched = 0
            async with host.conversation(id="long") as chat:
                assert chat.messages == live
                fetched = store.fetched
                costs.append((fetched, len(history_of(core_of(chat)).children.by_key)))
        assert all(fetched < 250_000 and children < 120 for fetched, children in costs), costs
        async with host.conversation(id="long") as chat:
            await chat.run("Hello").result  # which opens it
            store.fetched = 0
            assert "I was told: ['3']" in (await chat.run("Wait general-purpose-4").result).text
            for to, expected in (("Job-0", "['0', 'again']"), ("general-purpose-2", "['1', 'again']")):
                await chat.run(f"Tell {to}").result
                assert any(expected in message.content for message in chat.messages)
            assert store.fetched < 10_000
            await chat.run("Job last").result
            assert "agentId: general-purpose-751" in text_of(chat)


@guarantee("context.flat")
@virtual_time
async def test_answers_that_were_handed_over_outside_a_run_are_not_kept_for_ever(system):
    provider = subagents(system)
    for number in range(300):
        await one(provider, task(str(number)))
    assert (await one(provider, wait("worker-300"))).content == "answer to 299"
    assert (await one(provider, wait("worker-1"))).is_error


@guarantee("context.flat")
async def test_long_results_of_a_loop_with_no_session_go_with_it(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    loop = AgentLoop([Model(call("look"))], provider=Recorder(label="x" * 20_000))
    await loop.run("go").drained
    assert list(tmp_path.rglob("result-*"))
    del loop
    await AgentLoop([Model()]).run("lets the first run's task go").drained
    gc.collect()
    assert not list(tmp_path.iterdir())


def costly(request):
    return Reply(f"Re: {request.messages[-1].content[:7]}" + " word" * 100, spent=Spent(output_tokens=5))


@guarantee("context.rewind")
@pytest.mark.parametrize("back", [1, 2, 25])
@virtual_time
async def test_rewind_takes_back_whole_turns_also_from_behind_a_summary(system, back):
    model, session, seen = Windowed(6000, costly), Session(), []
    async with Host(model, system=system, workspace=False) as host:
        async with host.conversation(session=session) as chat:
            for turn in range(30):
                seen.append(chat.messages)
                await chat.run(f"Turn {turn}").result
            await chat.rewind(back)
            assert chat.messages == seen[-back] and model.summaries
            await chat.rewind()
            assert chat.messages == seen[-back - 1]
            await chat.run("Instead").result
            after = chat.messages
            with pytest.raises(ValueError, match=f"has {30 - back}"):
                await chat.rewind(31)
        assert f"Turn {30 - back}" not in text_of(model.accepted[-1])
    billed = [r.payload["spent"]["output-tokens"] for r in session.records() if r.type == "run-ended"]
    assert sum(billed) == 31 * 5 + 7 * len(model.summaries) and after[-2].content == "Instead"


@guarantee("context.rewind")
async def test_a_rewound_turns_children_are_not_heard_of_again_after_reopening(tmp_path):
    path, model = tmp_path / "s.jsonl", Windowed(50_000, delegating)
    async with Host(model, root=tmp_path) as host:
        async with host.conversation(session=path) as chat:
            for prompt in ("Hello", "Job 1"):
                await chat.run(prompt).result
            await chat.rewind()
        async with host.conversation(session=path) as chat:
            await chat.run("Job 2").result
    assert [message.content for message in chat.messages[:3]] == ["Hello", "Hello", "Job 2"]
    assert "general-purpose-1" not in text_of(chat) and "general-purpose-2" in text_of(chat)


@guarantee("context.endless")
@virtual_time
async def test_compact_summarises_now_and_is_billed(system):
    host = Host(Windowed(50_000, costly), system=system, workspace=False)
    async with host, host.conversation(session=Session()) as chat:
        await chat.run("First").result
        assert (await chat.compact()).spent.total_tokens == 7
        [head] = chat.messages
        assert "What went before." in head.content
        assert (await chat.run("Second").result).text.startswith("Re: Second")


@guarantee("context.fork")
@everywhere
async def test_a_fork_has_its_parents_prefix_and_permissions_and_cannot_fork(system, tmp_path):
    def script(request):
        last = request.messages[-1]
        if last.content.endswith("your half"):
            return [agent("again", "fork"), write("made.txt")]
        if "You are now a fork" in text_of(request):
            return " | ".join(message.content for message in request.messages[-2:])
        if last.content == "go":
            return [call("list_files"), background("other"), agent("your half", "fork")]
        return "Done." if is_child(request) else "Fine."

    model = Windowed(100_000, script)
    host = Host(model, system=system, root=project(tmp_path), deny=["Write(made.txt)"])
    async with host, host.conversation(session=Session()) as chat:
        await chat.run("The secret is plum.").result
        await chat.run("go").result
    parent = next(request for request in model.accepted if request.messages[-1].content == "go")
    fork = next(request for request in model.accepted if request.messages[-1].content.endswith("your half"))
    check_pairs(fork.messages)
    assert fork.tools == parent.tools and fork.messages[: len(parent.messages)] == parent.messages
    [report] = [message.content for message in chat.messages if " | " in message.content]
    assert "cannot start" in report and "denied" in report and not (tmp_path / "made.txt").exists()
