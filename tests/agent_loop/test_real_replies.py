"""What the loop makes of the ways in which real models and servers behave."""

import asyncio
import datetime
import json

import pytest

from retinue import AgentLoop, Child, CompletionBus, Hooks, Host, Session, Tools
from retinue.protocol import Reply, ToolCall

from support.harness import Model, call, everywhere, one, start, subagents, task, virtual_time
from support.projects import Cast, agent, play, project, tool
from support.tool_calls import Recorder, git, repository

guarantee = pytest.mark.guarantee
WRITTEN = json.dumps({"name": "task", "arguments": {"agent-type": "worker", "prompt": "a"}})


@guarantee("model.repair")
@everywhere
async def test_a_mended_call_runs_and_hooks_and_rules_see_its_real_name(system, tmp_path):
    (tmp_path / "a.txt").write_text("hello\n")
    twice = json.dumps(json.dumps({"path": "a.txt", "offset": None}))
    calls = [
        ToolCall("", "read_file", twice),
        tool("Glob", pattern="*.txt"),
        tool("Write_File", path="b.txt", content=""),
        agent("a", "explore", run_in_background="true"),
    ]
    cast, seen = Cast(calls, tool("task_wait", agent_id="Explore-1"), a=["Explored."]), []

    async def see(call):
        seen.append(call.name)

    await play(cast, tmp_path, system, allow=["*"], deny=["Write(b.txt)"], hooks=Hooks(before_tool=see))
    read, found, written, started, waited = (result.content for result in cast.results())
    assert "hello" in read and "a.txt" in found and "denied" in written
    assert started.startswith("STATUS: started") and waited.startswith("Explored.")
    assert seen == ["read_file", "glob", "write_file", "agent", "task_wait"]


@guarantee("model.repair")
@everywhere
async def test_a_plain_junk_key_is_refused_and_not_blamed_on_the_output_cap(system):
    result = await one(subagents(system), task(urgency="high"))
    assert result.is_error and "urgency" in result.content and "cut off" not in result.content


@guarantee("model.text-call")
@pytest.mark.parametrize("text", [WRITTEN, f"<tools>{WRITTEN}</tools>"])
@pytest.mark.parametrize("native", [False, True])
@everywhere
async def test_a_call_written_as_text_runs_unless_the_api_needs_none_of_that(system, text, native):
    model = Model(text, lambda request: request.messages[-1].content)
    model.native_calls = native
    result = await AgentLoop([model], provider=subagents(system)).run("go").result
    assert result.text == (text if native else "answer to a")


@guarantee("model.text-call")
@everywhere
async def test_what_only_looks_like_a_call_is_asked_for_twice_more_and_is_never_the_answer(system):
    broken = f"<tool_call>{WRITTEN[:-9]}"
    assert (await start(subagents(system), broken, broken, "In words.").result).text == "In words."
    result = await start(subagents(system), broken, broken, broken).result
    assert (result.outcome, result.reason) == ("failed", "malformed-call")
    quoting = f"For example, you could send `{WRITTEN}` to it."
    assert (await start(subagents(system), quoting).result).text == quoting


@guarantee("model.whole-answer")
@everywhere
async def test_an_answer_that_the_cap_split_is_joined(system):
    parts = Reply("PART-ONE ", truncated=True), Reply("PART-TWO ", truncated=True), "END"
    assert (await start(None, *parts).result).text == "PART-ONE PART-TWO END"


@guarantee("model.whole-answer")
@pytest.mark.parametrize(("second", "expected"), [("Found it.", "Found it."), ("", "said nothing")])
@everywhere
async def test_an_empty_last_reply_is_asked_for_once_more_and_no_remark_stands_in(system, second, expected):
    turns = Reply("I will look.", (call("look"),)), "", second
    result = await one(subagents(system, lambda spec: Child(start(Recorder(), *turns))), task())
    assert expected in result.content and "I will look" not in result.content


@guarantee("model.whole-answer")
@virtual_time
async def test_a_parent_may_wait_for_its_children_in_silence(system):
    provider = subagents(
        system, lambda spec: Child(start(None, lambda _: asyncio.sleep(9, "Done."))), background=True
    )
    model = Model(task(), "", "It is done.")
    result = await AgentLoop([model], provider=provider, bus=CompletionBus(system)).run("go").result
    assert result.text == "It is done." and [each.origin.kind for each in model.seen("user")[1:]] == [
        "subagent"
    ]


class OneAtATime(Model):
    """A server on this machine, which is silent while it reads a prompt or serves another request."""

    local = True

    def __init__(self, seconds):
        super().__init__()
        self._seconds, self._busy = seconds, asyncio.Lock()

    async def complete(self, request, on_text):
        async with self._busy:
            await asyncio.sleep(self._seconds)
        return Reply("Done.")


@guarantee("model.patience")
@pytest.mark.parametrize(("seconds", "timeout"), [(90, None), (600, None), (90, 100)])
@virtual_time
async def test_ten_children_on_a_server_that_serves_one_at_a_time_all_finish(system, seconds, timeout):
    server = OneAtATime(seconds)

    def spawn(spec):
        return Child(AgentLoop([server], request_timeout=timeout, max_retries=0).run(spec.prompt))

    provider = subagents(system, spawn, max_live=10)
    results = await provider.execute_tool_calls([task(str(number)) for number in range(10)])
    assert [result.content for result in results] == ["Done."] * 10


@guarantee("model.patience")
@pytest.mark.parametrize(("timeout", "limit"), [(None, 1800), (5, 5)])
@virtual_time
async def test_a_local_server_that_is_stuck_still_fails_at_the_hosts_timeout(system, timeout, limit):
    async with Host(OneAtATime(10**6), system=system, workspace=False, request_timeout=timeout) as host:
        result = await host.run("go", session=Session()).result
    assert result.reason == "model-error" and f"silent for {limit} s" in result.detail


@guarantee("model.stable-prefix")
async def test_the_prefix_holds_through_long_results_edited_notes_a_new_day_and_reopening(
    tmp_path, monkeypatch
):
    def long() -> str:
        """Says a lot."""
        return "x" * 50_000

    root = repository(project(tmp_path / "project"), {"AGENTS.md": "Tabs, never spaces.\n"})
    model, prompts = Model(call("long")), ["  first <b>\r\n", "second", "third"]

    async def say(prompt):
        async with Host(model, root=root, tools=Tools(long), allow=["long"]) as host:
            await host.run(prompt, session=tmp_path / "s.jsonl").result

    today = datetime.date.today()
    await say(prompts[0])
    (root / "AGENTS.md").write_text("Spaces now.\n")
    git(root, "checkout", "-q", "-b", "topic")
    tomorrow = today + datetime.timedelta(days=1)
    monkeypatch.setattr(
        "time.time", lambda: datetime.datetime.combine(tomorrow, datetime.time(12)).timestamp()
    )
    await say(prompts[1])
    await say(prompts[2])

    first, last = model.requests[0], model.requests[-1]
    assert all(each.tools == first.tools and each.messages[0] == first.messages[0] for each in model.requests)
    assert all(words in first.messages[0].content for words in (str(today), "Tabs, never", "git branch"))
    [change] = [message.content for message in last.messages if message.role == "user" and message.origin]
    assert all(words in change for words in (str(tomorrow), "Spaces now.", "topic"))
    assert [
        message.content for message in last.messages if message.role == "user" and not message.origin
    ] == prompts


@pytest.mark.parametrize(("models", "offered"), [(None, None), ({"haiku": "openai:tiny"}, ["haiku"])])
async def test_a_choice_of_model_is_offered_only_where_it_has_an_effect(tmp_path, models, offered):
    cast = Cast()
    await play(cast, tmp_path, agent_models=models)
    [declared] = [each for each in cast.root.requests[0].tools if each.name == "agent"]
    assert declared.parameters["properties"].get("model", {}).get("enum") == offered
