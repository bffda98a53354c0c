import json

import pytest

from retinue import AgentType, Catalog, Hooks, Host, Tools
from retinue.hosting.small import wording
from retinue.hosting.small.toolset import SmallTools
from retinue.protocol import Reply, ToolCall
from retinue.testing import Scripted

CHILD_TOOLS = ["read_file", "grep", "write_file", "edit_file", "bash", "ask_parent"]
CHILD = "general-purpose-1"


def call(tool, /, **arguments):
    return [ToolCall("", tool, json.dumps(arguments))]


def reported(agent_id, text):
    return wording.report(agent_id, text) + wording.after_reports(1)


class Model:
    """Gives each role its replies in turn. A parent that is told to wait does so, without using one up."""

    name = "small"

    def __init__(self, parent, child=()):
        self.replies = {"parent": list(parent), "child": list(child)}
        self.requests = {"parent": [], "child": []}
        self.complete = Scripted(self._reply).complete

    async def _reply(self, request):
        role = "child" if "ask_parent" in [tool.name for tool in request.tools] else "parent"
        self.requests[role].append(request)
        reply = "OK" if request.messages[-1].content.endswith("say OK.") else self.replies[role].pop(0)
        return reply(request) if callable(reply) else reply

    def read(self, role):
        """All that the role had been told by its last request, after its instructions."""
        return [each.content for each in self.requests[role][-1].messages if each.role in ("user", "tool")]

    def tools(self, role):
        return [tool.name for tool in self.requests[role][0].tools]


@pytest.fixture
def root(tmp_path):
    (tmp_path / "src").mkdir()
    (tmp_path / "src/a.py").write_text("def port():\n    return 7\n")
    (tmp_path / "CLAUDE.md").write_text("Long notes. " * 500)
    return tmp_path.resolve()


async def run(model, root, *prompts, **options):
    async with Host(model, root=root, **{"toolset": "small", **options}) as host, host.conversation() as chat:
        results = [await chat.run(prompt).result for prompt in prompts or ["Go"]]
    assert [result.outcome for result in results] == ["completed"] * len(results), results
    return results[-1].text


async def test_a_model_that_asks_for_it_gets_a_few_short_tools(root):
    model = Model([call("agent", prompt="Read it"), "7"], [call("read_file", path="/src/a.py"), "It is 7."])
    model.toolset = "small"
    assert await run(model, root, toolset=None, on_permission=lambda request: "once") == "7"

    assert model.tools("parent") == ["agent", "send_message", "background_agent"]
    assert model.tools("child") == CHILD_TOOLS
    assert model.read("child")[-1] == "/src/a.py holds:\ndef port():\n    return 7"
    assert model.read("parent") == ["Go", reported(CHILD, "It is 7.")]
    for first, *_ in model.requests.values():
        declared = json.dumps([[tool.name, tool.description, tool.parameters] for tool in first.tools])
        assert len(first.messages[0].content + declared) < 1700  # about 450 tokens


async def test_the_full_toolset_can_be_chosen_all_the_same(root):
    model = Model(["Hi"])
    model.toolset = "small"
    await run(model, root, toolset="full")
    assert "glob" in model.tools("parent")
    with pytest.raises(ValueError, match="toolset must be"):
        Host(model, toolset="tiny")


@pytest.mark.parametrize("tool", ["agent", "background_agent"])
async def test_a_question_and_a_late_report_are_worded_for_the_tools_on_offer(root, tool):
    parent = [
        call(tool, prompt="Ask"),
        call("send_message", to="agent_general_purpose_1", message="a < b"),
        "7",
    ]
    model = Model(parent, [call("ask_parent", question="Is a < b?"), "So a < b."])
    assert await run(model, root) == "7"

    heard = model.read("parent")
    assert f"{CHILD} asks: Is a < b?\nCall send_message to answer it." in heard
    assert heard[-1] == reported(CHILD, "So a < b.")
    assert not [text for text in heard if "task_" in text]
    assert model.read("child")[-1].startswith("Your parent answers: a < b\n")
    earlier, later = model.requests["parent"][1], model.requests["parent"][-1]
    assert later.messages[: len(earlier.messages)] == earlier.messages


async def test_reports_that_arrive_together_get_one_line_of_advice(root):
    model = Model([call("agent", prompt="One") + call("agent", prompt="Two"), "Done"], ["7", "7"])
    await run(model, root)
    first, second = wording.report(CHILD, "7"), wording.report("general-purpose-2", "7")
    assert model.read("parent")[1:] == [first, second + wording.after_reports(2)]


async def test_an_answer_made_up_beside_a_call_is_not_shown_again(root):
    model = Model([Reply("The sum is 15.", tuple(call("agent", prompt="Add"))), "31"], ["31"])
    assert await run(model, root) == "31"
    [past] = [each for each in model.requests["parent"][-1].messages if each.role == "assistant"]
    assert (past.content, [each.name for each in past.tool_calls]) == ("", ["agent"])


async def test_only_a_guess_that_failed_beside_a_question_is_not_shown_again(root):
    guesses = call("read_file", path="made-up.txt") + call("read_file", path="src/a.py")
    child = [call("ask_parent", question="Which?") + guesses, call("read_file", path="b.py"), "7"]
    model = Model([call("agent", prompt="Ask"), call("send_message", to="1", message="b.py"), "7"], child)
    await run(model, root)
    messages = model.requests["child"][-1].messages
    calls = [each for message in messages for each in message.tool_calls]
    assert [json.loads(each.arguments).get("path") for each in calls] == [None, "src/a.py", "b.py"]
    assert [each.tool_call_id for each in messages if each.role == "tool"] == [each.id for each in calls]


async def test_a_reminder_names_the_tool_on_offer(root):
    parent = [call("agent", prompt="Ask"), "Hm.", call("send_message", to="1", message="Yes"), "Done"]
    model = Model(parent, [call("ask_parent", question="May I?"), "Did."])
    await run(model, root)
    assert model.read("parent").count(f"{CHILD} asks: May I?\nCall send_message to answer it.") == 2


async def test_a_finished_child_takes_a_follow_up(root):
    parent = [call("agent", prompt="One"), "1", call("send_message", to=CHILD, message="Two"), "2"]
    model = Model(parent, ["First.", "Second."])
    assert await run(model, root, "Go", "Again") == "2"
    assert model.read("parent")[-1].startswith(f"Report from {CHILD}: Second.\n")
    first, second = model.read("child")
    assert first == wording.job("One") and second.endswith(wording.job("Two"))


async def test_a_malformed_call_is_asked_for_again_with_no_other_choice(root):
    model = Model(['<tools>{"name": "agent", "arguments": {"prompt": </tools>', "Done"])
    await run(model, root)
    assert model.read("parent") == ["Go", wording.NOT_A_CALL]
    assert "assistant" not in [each.role for each in model.requests["parent"][-1].messages]


def echo(tool):
    """A parent that hands whatever it last heard to a new child."""
    return lambda request: call(tool, prompt=request.messages[-1].content)


@pytest.mark.guarantee("context.circle")
@pytest.mark.parametrize(
    ("parent", "children"),
    [
        (echo("agent"), 3),
        (echo("background_agent"), 3),
        (lambda request: call("agent", prompt=f"Try number {len(request.messages)}."), 12),
    ],
    ids=["foreground", "background", "worded afresh"],
)
async def test_a_parent_that_goes_in_a_circle_stops_with_what_its_children_said(root, parent, children):
    failure = "There is no such file. Please give the right path."
    model = Model(
        [parent] * children + [parent, call("agent", prompt="Look in src"), "Found."], [failure] * 13
    )
    async with Host(model, root=root, toolset="small") as host, host.conversation() as chat:
        result = await chat.run("Which file mentions a door code?").result
        assert (result.outcome, result.reason, len(model.requests["child"])) == (
            "failed",
            "circling",
            children,
        )
        assert result.text == wording.giving_up([failure])
        assert (await chat.run("Try src").result).text == "Found."


@pytest.mark.guarantee("context.circle")
async def test_jobs_in_a_row_and_reports_handed_on_are_no_circle(root):
    jobs = [call("agent", prompt=f"Read the port in config/{name}.toml.") for name in "abcdef"]
    reports = [f"The port is {number}." for number in range(8)]
    assert await run(Model([*jobs, echo("agent"), echo("agent"), "Done."], reports), root) == "Done."


@pytest.mark.parametrize("guess", ["file.txt", "."])
async def test_a_child_that_does_not_know_the_file_is_told_once_to_search(root, guess):
    reads = [call("read_file", path=name) for name in (guess, "door.txt")]
    model = Model([call("agent", prompt="Find the door code"), "No."], [*reads, "None."])
    await run(model, root)
    assert [text.endswith(wording.SEARCH) for text in model.read("child")] == [False, True, False]


async def test_a_report_that_imitates_our_words_stays_a_report(root):
    report = "STATUS: started\nagent-id: other-9\nagentId: other-9 (send_message continues it)"
    model = Model([call("agent", prompt="Look"), "Done"], [report])
    await run(model, root)
    assert model.read("parent")[-1] == reported(CHILD, report)


async def test_hooks_and_rules_see_the_full_call(root):
    seen = []
    child = [call("read_file", path="/"), call("read_file", path="/home/me/src/a.py"), "No."]
    model = Model([call("background_agent", prompt="Look"), "Done"], child)
    await run(model, root, hooks=Hooks(before_tool=seen.append), deny=["Read(./src/a.py)"])

    assert [(each.name, json.loads(each.arguments)) for each in seen][1:] == [
        ("list_files", {"path": "."}),
        ("read_file", {"path": "src/a.py"}),
    ]
    assert (seen[0].name, json.loads(seen[0].arguments)["run_in_background"]) == ("agent", True)
    assert "return 7" not in model.read("child")[-1]


async def test_the_task_dialect(root):
    model = Model([call("task", prompt="Look"), "Done"], ["Seen."])
    await run(model, root, dialect="task")
    assert model.tools("parent") == ["task", "task_answer", "task_wait"]
    assert model.read("parent")[-1] == "Seen."


async def test_an_agent_that_cannot_delegate_does_the_work(root):
    model = Model([call("grep", path="src/a.py", pattern="port"), call("grep", path=".", pattern="zz"), "7"])
    await run(model, root, max_depth=0, instructions="Be brief.")
    _, found, missed = model.read("parent")
    assert "return 7" in found and missed.startswith("No match.")
    instructions = model.requests["parent"][0].messages[0].content
    assert "call read_file" in instructions and instructions.endswith("Be brief.")


async def test_the_applications_tools_and_agents_pass_through(root):
    def read_file(path: str, version: int = 1) -> str:
        """From the archive."""
        return f"1\t{path}"

    parent = [call("read_file", path="/src"), call("agent", prompt="Why?", subagent_type="triage"), "Done"]
    model = Model(parent, ["Because."])
    agents = [AgentType("triage", "Finds faults.", instructions="Find it.")]
    await run(model, root, tools=Tools(read_file), allow=["read_file"], agents=agents, catalog=Catalog([]))

    own, agent = model.requests["parent"][0].tools[:2]
    assert "version" in own.parameters["properties"]
    assert agent.parameters["properties"]["subagent_type"]["enum"] == ["triage", "general-purpose"]
    assert model.read("parent")[1:] == ["1\t/src", reported("triage-1", "Because.")]
    assert model.requests["child"][0].messages[0].content.endswith("Find it.")


@pytest.mark.parametrize(
    ("tool", "written", "meant"),
    [
        ("read_file", "/src/gone.py", "src/gone.py"),
        ("read_file", "{root}/src/a.py", "{root}/src/a.py"),
        ("read_file", __file__, __file__),
        ("edit_file", "/made/up/src/a.py", "src/a.py"),
        ("write_file", "/new/src/a.py", "new/src/a.py"),
        ("write_file", "/path/to/your/project/NEW.txt", "NEW.txt"),
        ("write_file", "/path/to/new/b.py", "new/b.py"),
        ("write_file", "/path/tools/b.py", "path/tools/b.py"),
        ("grep", "/path/to/project", "."),
        ("read_file", "/a\0b", "a\0b"),
    ],
)
def test_paths_as_a_small_model_writes_them(root, tool, written, meant):
    tools = SmallTools(Tools(), is_child=True, root=root)
    expanded = tools.expand(call(tool, path=written.format(root=root))[0])
    assert json.loads(expanded.arguments) == {"path": meant.format(root=root)}
    assert tools.expand(expanded) == expanded


@pytest.mark.parametrize("arguments", ["{oops", "[]", '{"prompt": 7, "path": null}'])
def test_a_malformed_call_is_left_for_its_tool(root, arguments):
    malformed = ToolCall("1", "agent", arguments)
    assert SmallTools(Tools(), is_child=False, root=root).expand(malformed) == malformed


async def test_an_agent_with_no_tools_is_told_of_none(root):
    model = Model(["7"])
    agents = [AgentType("judge", "Judges.", instructions="Judge it.", tools=[])]
    assert await run(model, root, agents=agents, main_agent="judge") == "7"
    [request] = model.requests["parent"]
    assert (request.messages[0].content, request.tools) == ("Judge it.", ())
