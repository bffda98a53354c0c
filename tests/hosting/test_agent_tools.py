"""`AgentTools` alone: what it declares, what it refuses, and how it calls back."""

import asyncio
import threading

import pytest

from retinue import AgentTools, Catalog, Policy, ToolRegistry
from retinue.protocol import ToolCall

from support.agent_files import write_agent
from support.harness import begin, one, start
from support.projects import agent, project, send, tool
from support.tool_calls import names_of


@pytest.fixture
def catalog(tmp_path):
    headers = {"reader": "tools: Read, Grep", "careful": "disallowedTools: Bash, Write", "idle": "tools: []"}
    return Catalog.default(project(tmp_path, **headers))


class Callback:
    def __init__(self):
        self.calls = []

    async def __call__(self, *arguments):
        self.calls.append(arguments)
        return "Reported.", False


@pytest.mark.guarantee("agent.tools")
async def test_the_callbacks_get_the_checked_call_and_give_the_result(catalog):
    on_spawn, on_send = Callback(), Callback()
    options = {"model": "haiku", "run_in_background": True, "name": "ada", "isolation": "worktree"}
    calls = [
        agent("Read it.", "reader", id="c1", **options),
        agent("Do it."),
        send("ada", "More.", summary="more"),
    ]
    run = start(AgentTools(catalog, on_spawn, on_send), *calls)
    await run.result

    (reader, call, context), (default, plain, _) = on_spawn.calls
    assert (reader.name, call.prompt, call.description, context.call_id) == (
        "reader",
        "Read it.",
        "a job",
        "c1",
    )
    assert {key: getattr(call, key) for key in options} == options and context.run is run
    assert (default.name, plain.run_in_background, plain.isolation) == ("general-purpose", False, None)
    [(message, _)] = on_send.calls
    assert (message.to, message.message, message.summary) == ("ada", "More.", "more")


@pytest.mark.guarantee("agent.tools")
async def test_a_sync_callback_runs_off_the_event_loop_and_may_give_an_error(catalog):
    provider = AgentTools(catalog, lambda *_: (threading.current_thread().name, True))
    result = await one(Policy(ToolRegistry(provider)), agent("job"))
    assert result.is_error and result.content not in ("", threading.current_thread().name)
    assert "failed" not in result.content


@pytest.mark.guarantee("agent.tools")
async def test_send_message_exists_only_with_on_send(catalog):
    without = AgentTools(catalog, Callback())
    assert await names_of(without) == ["agent"]
    assert "send_message" not in (await without.tools_for_llm())[0].description.partition("\n\n")[2]
    assert (await one(without, send("ada"))).is_error
    assert await names_of(AgentTools(catalog, Callback(), Callback())) == ["agent", "send_message"]


@pytest.mark.guarantee("agent.tools")
async def test_agent_calls_run_together_and_messages_one_at_a_time(catalog):
    all_started, steps = asyncio.Barrier(3), []

    async def on_spawn(_, call, context):
        await all_started.wait()
        return call.prompt, False

    async def on_send(message, context):
        steps.append(f"{message.to} begins")
        await asyncio.sleep(0)
        steps.append(f"{message.to} ends")
        return message.to, False

    results = await begin(AgentTools(catalog, on_spawn, on_send), *map(agent, "abc"), *map(send, "xy"))
    assert [result.content for result in results] == list("abcxy")
    assert steps == ["x begins", "x ends", "y begins", "y ends"]


@pytest.mark.guarantee("agent.arguments")
@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (agent(" \n"), "prompt"),
        (agent(["job"]), "prompt"),
        (tool("agent", prompt="job"), "description"),
        (agent("job", model="gpt-5"), "sonnet, opus, haiku"),
        (agent("job", isolation="container"), "worktree"),
        (agent("job", isolation=False), "isolation"),
        (agent("job", run_in_background="yes"), "true or false"),
        (agent("job", resume="reader-1"), "resume"),
        (agent("job", "Reader"), "careful, idle, reader, general-purpose, Explore, Plan"),
        (ToolCall("c", "agent", '{"prompt": "cut of'), "JSON object"),
        (send("ada", ""), "message"),
        (send(" "), "`to`"),
        (send("ada", urgent=True), "urgent"),
    ],
)
async def test_a_bad_call_is_an_error_result_and_starts_nothing(catalog, call, cause):
    callback = Callback()
    result = await one(AgentTools(catalog, callback, callback), call)
    assert result.is_error and cause in result.content
    assert not callback.calls


@pytest.mark.guarantee("agent.arguments")
@pytest.mark.parametrize("callback", [lambda *_: 1 / 0, lambda *_: None, lambda *_: "Reported."])
async def test_a_callback_that_raises_or_gives_the_wrong_shape_is_an_error_result(catalog, callback):
    results = await begin(AgentTools(catalog, callback, callback), agent("job"), send("ada"))
    assert all(result.is_error and "failed" in result.content for result in results)


@pytest.mark.guarantee("agent.description")
async def test_the_description_has_a_line_for_each_agent_and_then_the_advice(catalog):
    [declared, _] = await AgentTools(catalog, Callback(), Callback()).tools_for_llm()
    listing, _, advice = declared.description.partition("\n\n")
    lines = listing.splitlines()[1:]
    assert len(lines) == len(catalog.agents)
    assert lines[:3] == [
        "- careful: The careful. (Tools: All tools except bash, write_file)",
        "- idle: The idle. (Tools: none)",
        "- reader: The reader. (Tools: read_file, grep)",
    ]
    assert lines[3].startswith("- general-purpose: ") and lines[3].endswith("(Tools: *)")
    for topic in ("Do not delegate", "run_in_background", "send_message", "Several calls", "worktree"):
        assert topic in advice


@pytest.mark.guarantee("agent.description")
async def test_hundreds_of_wordy_agents_still_make_a_usable_text(tmp_path):
    for number in range(300):
        write_agent(
            tmp_path / f"agent-{number}.md", "description: |\n" + "  Use it for this, and for that.\n" * 100
        )
    [declared] = await AgentTools(Catalog([tmp_path]), Callback()).tools_for_llm()
    assert declared.description.count("\n- agent-") == 300
    assert len(declared.description) < 40_000
