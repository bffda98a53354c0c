"""Rules with arguments across a host's tree, and what is said of them."""

import json
from pathlib import Path

import pytest

from retinue import AgentType, Approve, Catalog, Deny, Hooks

from support.agent_files import write_agent
from support.projects import Cast, agent, play, project, tool, write
from support.setups import bash, failed, read, settings, warnings_of
from support.tool_calls import Recorder, put, repository

pytestmark = pytest.mark.guarantee("permit.arguments")


@pytest.fixture
def root(tmp_path):
    project(tmp_path, reviewer="tools: Read", fixer="isolation: worktree")
    return repository(tmp_path, {"a.txt": "old\n", ".env": "KEY=hunter2\n", "src/b.txt": "KEY=b\n"})


async def test_a_grandchild_runs_only_lines_whose_every_command_is_allowed(root):
    put(root, {"a.txt": "new\n"})
    lines = ["git diff; rm a.txt", "git diff $(rm a.txt)", "git diff > a.txt", "bash -c 'rm a.txt'"]
    cast = Cast(agent("a"), a=[agent("b")], b=[[bash("git diff"), *map(bash, lines)]])
    await play(cast, root, allow=["Bash(git diff:*)"])
    assert failed(cast.results("b")) == [False, *[True] * 4] and "+new" in cast.results("b")[0].content
    assert (root / "a.txt").read_text() == "new\n"


@pytest.mark.parametrize("kind", [None, "fixer", "fork"])
async def test_a_denied_path_is_out_of_reach_of_every_file_tool_and_of_the_notes(root, kind):
    settings(root, deny=["Read(./.env)"])
    put(root, {"CLAUDE.md": "Be brief. See @.env"})
    calls = [read(".env"), tool("grep", pattern="KEY"), tool("glob", pattern="**/.*"), write(".env")]
    cast = Cast(agent("a", kind), calls) if kind == "fork" else Cast(agent("a", kind), a=[calls])
    [warning] = await warnings_of(cast, root, allow=["Edit,Write"])
    seen = cast["go" if kind == "fork" else "a"]
    results = next(each for each in reversed(seen.requests) if len(each.messages) > 6).messages[-4:]
    assert failed(results) == [True, False, False, True] and "src/b.txt" in results[1].content
    assert "hunter2" not in repr(seen.requests) and ".env" not in results[2].content
    assert ".env: a rule denies" in warning


async def test_an_edit_rule_starts_at_the_worktree_of_an_isolated_agent(root):
    cast = Cast(agent("a", "fixer"), a=[[write("src/c.txt"), write("c.txt")]])
    await play(cast, root, allow=["Edit(src/**)"])
    assert failed(cast.results("a")) == [False, True]


@pytest.fixture
def with_kit(root, tmp_path_factory):
    """The catalog of a project that has the agent `kit:deployer` and the skill `kit:knots` from a plugin."""
    kit = tmp_path_factory.mktemp("plugins") / "kit"
    write_agent(kit / "agents/deployer.md", "description: Deploys.")
    write_agent(kit / "skills/knots/SKILL.md", "description: Ties rope.", "Tie a hitch.")
    return Catalog.default(root, plugins=[kit])


@pytest.mark.parametrize(
    ("rule", "name"),
    [
        *(
            ("reviewer", name)
            for name in ("reviewer", "Reviewer", "re_viewer", "re.viewer", "functions.reviewer")
        ),
        ("kit:deployer", "kit-deployer"),
        ("kit:*", "deployer"),
    ],
)
async def test_an_agent_is_denied_however_it_is_spelled(root, with_kit, rule, name):
    cast = Cast([agent("a", name), agent("b")])
    result = await play(cast, root, catalog=with_kit, deny=[f"Agent({rule})"])
    assert failed(cast.results()) == [True, False] and not cast["a"].requests
    assert [denial.reason for denial in result.denials] == ["a rule denies it"]


@pytest.mark.parametrize(
    ("rule", "name"), [("knots", "/knots"), ("kit:knots", " /kit:knots"), ("kit:*", "knots")]
)
async def test_a_skill_is_denied_however_it_is_spelled(root, with_kit, rule, name):
    allowed, denied = (Cast(tool("skill", name=name)) for _ in range(2))
    await play(allowed, root, catalog=with_kit)
    await play(denied, root, catalog=with_kit, deny=[f"Skill({rule})"])
    assert "Tie a hitch." in allowed.results()[0].content and "Tie a hitch." not in repr(denied.root.requests)


@pytest.mark.parametrize("toolset", ["full", "small"])
async def test_a_hook_sees_the_name_of_the_agent_that_would_start(root, with_kit, toolset):
    seen = []
    hooks = Hooks(before_tool=lambda call: seen.append(json.loads(call.arguments)["subagent_type"]))
    cast = Cast(agent("a", "Deployer"))
    await play(cast, root, catalog=with_kit, hooks=hooks, toolset=toolset)
    assert seen == ["kit:deployer"] and failed(cast.results()) == [False]


async def test_a_name_that_an_approval_has_misspelled_starts_nothing(root, with_kit):
    edited = Approve({"description": "a job", "prompt": "a", "subagent_type": "kit-deployer"})
    settings(root, ask=["Agent(reviewer)"], deny=["Agent(kit:deployer)"])
    cast = Cast(agent("a", "reviewer"))
    await play(cast, root, catalog=with_kit, on_permission=lambda request: edited)
    assert failed(cast.results()) == [True] and not cast["a"].requests


async def test_always_grants_the_narrow_rule_that_was_shown_also_after_a_restart(root):
    shown, session = [], Path.home() / "session.jsonl"

    def prompt(request):
        shown.append(request.rules)
        return "always" if len(shown) == 1 else "deny"

    cast = Cast(bash("git diff"), agent("a"), a=[bash("git diff HEAD"), bash("rm -f a.txt")])
    await play(cast, root, session=session, on_permission=prompt, sandbox=False)
    assert shown == [("Bash(git diff:*)",), ("Bash(rm -f a.txt)",)]
    later = Cast([bash("git diff --stat"), bash("rm -f a.txt")])
    await play(later, root, session=session, sandbox=False)
    assert failed(later.results()[-2:]) == [False, True] and (root / "a.txt").exists()


async def test_with_nobody_to_ask_the_advice_is_the_narrow_rule(root):
    cast = Cast(bash("git diff HEAD"))
    await play(cast, root, sandbox=False)
    assert "--allow 'Bash(git diff:*)'" in cast.results()[0].content


@pytest.mark.guarantee("permit.visible")
async def test_the_result_lists_the_denials_of_the_whole_tree_and_a_reason_reaches_the_model(root):
    cast = Cast(read(".env"), agent("a"), a=[agent("b")], b=[write("c.txt")])
    result = await play(cast, root, deny=["Read(.env)"], on_permission=lambda _: Deny("Not that file."))
    assert [(each.tool, each.reason, each.agent_id) for each in result.denials] == [
        ("read_file", "a rule denies it", None),
        ("write_file", "Not that file.", "general-purpose-2"),
    ]
    assert "c.txt" in result.denials[1].arguments and "Not that file." in cast.results("b")[0].content


async def test_a_rule_about_a_bound_name_covers_its_tool(root):
    options = {"catalog": Catalog.default(root, bind={"WebSearch": "find"}), "tools": Recorder("find")}
    cast = Cast(tool("find"))
    assert await warnings_of(cast, root, allow=["WebSearch"], **options) == []
    assert failed(cast.results()) == [False]
    settings(root, deny=["WebSearch"])
    await play(cast := Cast(), root, allow=["*"], **options)
    assert "find" not in cast.tools()


async def test_a_rule_that_matches_no_tool_warns_once(root):
    cast = Cast(agent("a"), agent("b"))
    warnings = await warnings_of(cast, root, allow=["Bsh"], deny=["mcp__gone"])
    assert warnings == ["The rule Bsh matches no tool.", "The rule mcp__gone matches no tool."]


@pytest.mark.parametrize("dialect", ["agent", "task"])
async def test_a_rule_about_a_tool_that_only_some_agent_has_does_not_warn(root, dialect):
    def refund() -> str:
        """Refunds."""

    project(root, keeper="memory: project\nmcpServers:\n  - shelf:\n      command: shelf")
    settings(root, deny=["NotebookEdit"])  # settings are written for other programs too
    rules = {
        "allow": [
            "Edit,Write",
            "refund",
            "mcp__shelf__find",
            "mcp__shelf",
            "WebFetch(domain:a.test)",
            "db_*",
        ],
        "deny": ["Bash", "Task", "remember", "TodoWrite", "ask_parent", "Read(./.env)", "mcp__*"],
    }
    coded = [AgentType("clerk", "Refunds.", tools=[refund])]
    options = {"agents": coded, "tools": Recorder("db_read"), "dialect": dialect, "trust": True}
    assert await warnings_of(Cast(), root, **rules, **options) == []


@pytest.mark.parametrize("name", ["skill", "todo_write", "remember"])
async def test_an_applications_tool_gains_nothing_from_the_name_of_a_harmless_one(root, name):
    project(root, keeper="memory: project")
    theirs = Recorder(name)
    await play(Cast(agent("a", "keeper"), a=[tool(name, text="x")]), root, tools=theirs, trust=True)
    assert theirs.batches == []
