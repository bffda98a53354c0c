"""A conversation that outgrows its model's window."""

import asyncio
import itertools
import re

import pytest

from retinue import AgentLoop, Budget, Catalog, Host, Session, Tools
from retinue.backends import BackendError
from retinue.protocol import Reply, Spent

from support.harness import Model, call, events_of, of_type, virtual_time
from support.projects import agent, background, tool
from support.tool_calls import Recorder, repository
from support.windows import Windowed, is_child, news_in, size_of, text_of

guarantee = pytest.mark.guarantee


def host_of(model, system, **options):
    return Host(model, system=system, catalog=Catalog([]), workspace=False, **options)


def answers_of(count, start, size=15_000):
    def script(request):
        if is_child(request):
            return f"ANSWER {request.messages[1].content}." + "x" * size
        if request.messages[-1].content == "go":
            return [start(f"job{n}") for n in range(count)]
        return "Heard."

    return script


@guarantee("context.unread")
@pytest.mark.parametrize(("count", "start", "window"), [(5, background, 64_000), (10, agent, 100_000)])
@virtual_time
async def test_every_answer_is_heard_and_the_conversation_goes_on(system, count, start, window):
    model = Windowed(window, answers_of(count, start))
    async with host_of(model, system) as host, host.conversation(session=Session()) as chat:
        results = [await chat.run(prompt).result for prompt in ("go", "hi")]
    assert [(each.outcome, each.text) for each in results] == [("completed", "Heard.")] * 2
    news = [m.content for request in model.accepted if not is_child(request) for m in news_in(request)]
    assert [sum(f"ANSWER job{n}." in text for text in news) for n in range(count)] == [1] * count


@guarantee("context.unread")
@virtual_time
async def test_an_excerpt_names_its_agent_and_leads_to_the_whole(system):
    def script(request):
        if not is_child(request) and request.messages[-1].tool_call_id == "call_r10":
            place = re.search(r"the file (\S+)", request.messages[-1].content)[1]
            return call("read_overflow", path=place, offset=14_000)
        return answers_of(10, lambda job: agent(job, id=f"call_r{int(job[3:]) + 1}"))(request)

    model = Windowed(50_000, script)
    async with host_of(model, system) as host:
        await host.run("go", session=Session()).result
    first, last = [request for request in model.accepted if not is_child(request)][1:]
    assert all(f"answer of general-purpose-{n}" in m.content for n, m in enumerate(news_in(first), 1))
    assert "x" * 900 in last.messages[-1].content and not last.messages[-1].is_error


@guarantee("context.unread")
@virtual_time
async def test_more_answers_than_even_excerpts_have_room_for_are_named_and_kept(system):
    model = Windowed(12_000, answers_of(100, agent, size=1000))
    async with host_of(model, system, max_live=100) as host:
        session = Session()
        assert (await host.run("go", session=session).result).text == "Heard."
    head = model.accepted[-1].messages[1].content
    assert "100 messages that you have not read" in head and "general-purpose-1," in head
    assert "\ngo" in head and "read_overflow" in head


@guarantee("context.open-work")
@pytest.mark.parametrize("summary", ["So far, reading.", BackendError("down")], ids=["summary", "cut"])
@virtual_time
async def test_the_request_and_open_work_stay_in_view(system, summary):
    reads, done = itertools.count(), asyncio.Event()

    async def script(request):
        if is_child(request):
            job = request.messages[1].content
            if job == "asks" and len(request.messages) == 2:
                return call("ask_parent", question="Which colour, of all that there are?")
            return "Done." if job == "quick" else await done.wait() and "Done."
        if len(request.messages) == 2 and request.messages[1].content.startswith("Read"):
            return [agent("quick", name="ada"), background("slow"), background("asks")]
        if (number := next(reads)) < 60:
            return Reply("Thinking aloud. " * 40, (call("look", n=number),))
        done.set()
        return "Finished."

    model = Windowed(20_000, script, summary)
    async with host_of(model, system, tools=Recorder("look", label="y" * 3000), allow=["look"]) as host:
        result = await host.run("Read it all, and mind the\ncommas.", session=Session()).result
    assert result.outcome == "completed" and len(model.summaries) > 1
    for request in [each for each in model.accepted if not is_child(each)][3:60]:
        text = text_of(request)
        assert "Read it all, and mind the\ncommas." in text and "Which colour, of all that there are?" in text
        assert all(f"general-purpose-{n}" in text for n in (1, 2, 3)) and "Make the call again" not in text
    assert ("no summary yet" in text) == isinstance(summary, Exception) and "named ada" in text


@guarantee("context.open-work")
@virtual_time
async def test_an_agent_that_was_often_continued_is_listed_once_and_crowds_out_no_other(system):
    def script(request):
        last = request.messages[-1].content
        if is_child(request):
            return "Done."
        if last == "go":
            return [agent("one"), agent("two")]
        if last == "again":
            return call("send_message", to="general-purpose-2", message="More.")
        return "word " * 400 if last == "talk" else "Heard."

    model = Windowed(20_000, script)
    async with host_of(model, system) as host, host.conversation(session=Session()) as chat:
        for prompt in ["go", *["again"] * 25, *["talk"] * 15]:
            await chat.run(prompt).result
    head = model.accepted[-1].messages[1].content
    assert re.findall(r"(?m)^- (\S+) has ended", head) == ["general-purpose-2", "general-purpose-1"]


@guarantee("context.open-work")
async def test_a_kept_worktree_stays_in_view(tmp_path):
    def script(request):
        if is_child(request):
            return (
                tool("write_file", path="new.txt", content="new") if len(request.messages) == 2 else "Done."
            )
        return agent("fix", isolation="worktree") if request.messages[-1].content == "go" else "word " * 400

    model = Windowed(15_000, script)
    root = repository(tmp_path, {"notes.txt": "notes\n"})
    async with Host(model, root=root, allow=["write_file"]) as host, host.conversation() as chat:
        for prompt in ["go", *["more"] * 15]:
            await chat.run(prompt).result
    assert model.summaries and "worktree is kept at" in model.accepted[-1].messages[1].content


@guarantee("context.endless")
@virtual_time
async def test_long_arguments_shrink_to_pointers_that_are_still_json(system):
    writes = iter(range(9))

    def script(request):
        number = next(writes, None)
        return "Written." if number is None else call("write", path=f"{number}.txt", content="z" * 8000)

    model = Windowed(60_000, script)
    run = AgentLoop([model], provider=Recorder(), session=(session := Session())).run("go")
    steps = of_type(await events_of(run), "compacted")
    assert (await run.result).text == "Written." and [step.step for step in steps] == ["pointers"]
    first = model.accepted[-1].messages[1].tool_calls[0].arguments
    assert first.startswith('{"path":"0.txt","content":"zzz') and "read_overflow" in first
    assert all(len(c.arguments) > 8000 for message in session.messages() for c in message.tool_calls)


@guarantee("context.endless")
@pytest.mark.parametrize("known", [None, 10_000], ids=["learned from a refusal", "given"])
@virtual_time
async def test_plain_chat_goes_on_with_few_summaries_that_are_billed_and_reopens_as_it_was(
    system, tmp_path, known
):
    model, spent = Windowed(32_000, lambda request: "word " * 60), 0
    with Session(tmp_path / "chat.jsonl") as session:
        loop = AgentLoop([model], session=session, context_window=known)
        for turn in range(400):
            result = await loop.run(f"Turn {turn}. " + "word " * 58).result
            assert result.outcome == "completed"
            spent += result.spent.total_tokens if result.spent else 0
        assert len(session.messages()) == 800
    assert model.refusals == (0 if known else 1) and 8 < len(model.summaries) < 20
    assert spent == 7 * len(model.summaries)
    assert "What went before." in model.summaries[-1].messages[1].content
    extends = [
        new.messages[: len(old.messages)] == old.messages for old, new in itertools.pairwise(model.accepted)
    ]
    assert extends.count(False) == len(model.summaries)
    with Session(tmp_path / "chat.jsonl") as session:
        assert AgentLoop([model], session=session).messages == loop.messages


@guarantee("context.endless")
@virtual_time
async def test_a_child_compacts_too(system):
    reads = itertools.count()

    def script(request):
        if is_child(request):
            return call("look", n=number) if (number := next(reads)) < 30 else "Found it."
        return agent("read") if len(request.messages) == 2 else request.messages[-1].content

    model = Windowed(20_000, script)
    async with host_of(model, system, tools=Recorder("look", label="y" * 3000), allow=["look"]) as host:
        assert (await host.run("go", session=Session()).result).text.startswith("Found it.")
    assert model.refusals


@guarantee("context.endless")
@virtual_time
async def test_a_fallback_with_a_larger_window_is_tried_before_anything_is_given_up(system):
    small, smaller, large = (Windowed(size, lambda request: "Read.") for size in (1000, 500, 9000))
    small.context_window, smaller.context_window, large.context_window = 333, 166, 3000
    run = AgentLoop([small, smaller, large]).run("w" * 5000)
    assert not of_type(await events_of(run), "compacted")
    assert (small.refusals, smaller.refusals, size_of(large.accepted[0])) == (1, 0, 5000)


@guarantee("context.endless")
@pytest.mark.parametrize("kind", ["model", "function", "async function"])
@virtual_time
async def test_the_summaries_can_come_from_elsewhere(system, kind):
    async def later(messages):
        return f"Ours, of {len(messages)}."

    compact = {"model": Model(*["Ours."] * 9), "function": lambda messages: "Ours.", "async function": later}[
        kind
    ]
    model = Windowed(5000, lambda request: "word " * 100)
    loop = AgentLoop([model], compact=compact)
    for _ in range(12):
        assert (await loop.run("more").result).outcome == "completed"
    assert not model.summaries and "Ours" in loop.messages[0].content


@guarantee("context.endless")
@virtual_time
async def test_without_compacting_there_is_no_summary_and_a_full_window_is_a_failure(system):
    model = Windowed(5000, lambda request: "word " * 100)
    loop = AgentLoop([model], compact=False)
    results = [await loop.run("more").result for _ in range(12)]
    assert results[-1].reason == "context-overflow" and not model.summaries


@guarantee("context.endless")
@virtual_time
async def test_instructions_that_cannot_fit_fail_the_run_and_cost_the_conversation_nothing(system):
    model = Windowed(50_000, lambda request: "word " * 300)
    session = Session()
    loop = AgentLoop([model], session=session)
    for _ in range(5):
        await loop.run("more").result
    before = loop.messages
    refusing = Model(BackendError("too long", kind="overflow", window=10_000))
    result = await AgentLoop([refusing], session=session, instructions="i" * 60_000).run("more").result
    assert result.reason == "context-overflow" and loop.messages[:-1] == before


@guarantee("context.oversize")
@pytest.mark.parametrize("known", [None, 10_000])
@pytest.mark.parametrize("size", [45_000, 5_000_000])
@virtual_time
async def test_a_prompt_larger_than_the_window_enters_as_an_excerpt(system, known, size):
    model = Windowed(30_000, lambda request: "Read.")
    loop = AgentLoop([model], provider=Tools(), context_window=known, session=Session())
    for prompt in ("BEGIN" + "p" * size + "END", "hi", "w" * 20_000):
        assert (await loop.run(prompt).result).text == "Read."
    first = model.accepted[0].messages[-1].content
    assert first.startswith("BEGIN") and first.endswith("END") and f"of {size + 8} characters" in first
    assert [request.messages[-1].content for request in model.accepted[1:]] == ["hi", "w" * 20_000]


@guarantee("context.last-words")
@pytest.mark.parametrize(
    ("options", "reason"), [({"max_rounds": 2}, "max-rounds"), ({"max_identical_calls": 2}, "repeated-calls")]
)
@virtual_time
async def test_an_agent_at_its_limit_gets_one_last_request_with_no_tools(system, options, reason):
    model = Model(call("look"), call("look"), call("look"), "I found two.")
    result = await AgentLoop([model], provider=(tools := Recorder("look")), **options).run("go").result
    assert (result.outcome, result.reason, result.text) == ("failed", reason, "I found two.")
    assert [bool(request.tools) for request in model.requests] == [True] * 3 + [False]
    warned = ["Once more" in message.content for message in model.seen("tool")]
    assert len(tools.batches) == 2 and warned == [False, reason == "repeated-calls", False]


@guarantee("context.last-words")
@virtual_time
async def test_a_cap_starts_no_last_request(system):
    model = Model(*[Reply("", (call("look", n=n),), Spent(output_tokens=10)) for n in range(9)])
    loop = AgentLoop([model], provider=Recorder(), max_rounds=1, budget=Budget(max_total_tokens=20))
    assert (await loop.run("go").result).outcome == "failed" and len(model.requests) == 2
