"""The tools that agent files name, what a parent is told of them, and the notes."""

import asyncio
import re
from pathlib import Path

import pytest

from retinue import AgentType, Catalog, Host

from support.agent_files import write_agent
from support.projects import Cast, agent, play, project, tool
from support.setups import failed, warnings_of
from support.tool_calls import Recorder, put, repository


def description(cast, prompt="go", name="agent"):
    return next(each.description for each in cast[prompt].requests[0].tools if each.name == name)


def told(cast, name, prompt="go"):
    return re.search(rf"^- {name}: .*\(Tools: (.*)\)$", description(cast, prompt), re.MULTILINE)[1]


@pytest.mark.guarantee("agent.honest-tools")
@pytest.mark.parametrize(
    ("header", "deny", "has"),
    [
        ("tools: Read, WebSearch, WebFetch, TodoWrite, Skill", [], "read_file, web_fetch, todo_write"),
        ("tools: Read, Bash", ["Bash"], "read_file"),
        ("tools: Read, Bash, Edit\npermissionMode: plan", [], "read_file"),
        ("tools: Read, Bash, Agent\npermission: {bash: deny, task: deny}", [], "read_file"),
        ("tools: WebSearch, NotebookEdit", [], "none"),
        ("tools: Bash\npermissionMode: plan", [], "none"),
    ],
)
async def test_a_parent_is_told_of_the_tools_that_the_child_then_has(tmp_path, header, deny, has):
    cast = Cast(agent("a", "helper"))
    await play(cast, project(tmp_path, helper=header), deny=deny)
    assert told(cast, "helper") == has
    assert cast.tools("a") - {"ask_parent"} == set(has.split(", ")) - {"none"}
    assert ("had no tools" in cast.results()[0].content) == (has == "none")


@pytest.mark.guarantee("agent.honest-tools")
async def test_limits_depth_and_all_are_told_as_they_are(tmp_path):
    headers = {
        "lead": "tools: Agent, Bash(git diff:*)",
        "any": "tools: all",
        "planner": "permissionMode: plan",
    }
    cast = Cast(agent("a"))
    await play(cast, project(tmp_path, **headers), max_depth=2)
    assert "agent" in told(cast, "lead").split(", ") and told(cast, "lead", "a") == "Bash(git diff:*)"
    assert (told(cast, "any"), told(cast, "planner")) == ("*", "All tools except write_file, edit_file, bash")


@pytest.mark.guarantee("agent.honest-tools")
async def test_an_agents_own_tool_is_told_of_it_alone_and_only_where_it_is_not_denied(tmp_path):
    def refund() -> str:
        """Refunds."""

    kinds = [AgentType("clerk", "Refunds.", tools=[refund]), AgentType("aide", "Aids.", tools=["refund"])]
    casts = Cast(), Cast()
    async with Host(casts[0], workspace=False, agents=kinds) as host:
        for cast, deny in zip(casts, ([], ["refund"]), strict=True):
            async with host.conversation(model=cast, deny=deny) as chat:
                await chat.run("go").result
    assert [told(cast, name) for cast in casts for name in ("clerk", "aide")] == ["refund", *["none"] * 3]


async def test_with_hundreds_of_agents_a_child_gets_a_short_list_and_can_find_the_rest(tmp_path):
    for number in range(400):
        about = "Tunes the flux capacitor." if number == 399 else "Does a job with great care. " * 10
        write_agent(tmp_path / f".claude/agents/specialist-{number:03}.md", f"description: {about}")
    cast = Cast(agent("a"), a=[agent("b", "flux capacitor"), agent("b", "specialist-399")])
    await play(cast, tmp_path)
    assert len(description(cast, "a")) < 5_500 and "specialist-399" not in description(cast, "a")
    assert failed(cast.results("a")) == [True, False] and "specialist-399" in cast.results("a")[0].content


async def test_a_child_gets_a_skill_and_its_files_and_keeps_a_checklist(tmp_path):
    skill = {
        "SKILL.md": "---\ndescription: Ships it.\n---\nShip $ARGUMENTS.",
        "steps.md": "Tag.",
        "key": "4711",
    }
    put(Path.home() / ".claude/skills/ship", skill)
    calls = [
        tool("skill", name="ship", arguments="v2"),
        tool("skill", name="ship", file="steps.md"),
        tool("todo_write", todos=[{"content": "Tag it", "status": "pending"}]),
        tool("skill", name="ship", file="key"),
    ]
    cast = Cast(agent("a", "helper"), a=[calls])
    await play(cast, project(tmp_path, helper="tools: Skill, TodoWrite"), deny=["Read(~/.claude/**/key)"])
    assert "ship: Ships it." in description(cast, "a", "skill") and cast.results("a")[3].is_error
    starts = ("Ship v2.", "Tag.", "0 of 1 done.")
    assert all(map(str.startswith, (result.content for result in cast.results("a")), starts))


@pytest.mark.parametrize("allow_private", [[], ["127.0.0.1"]])
async def test_web_fetch_asks_by_domain_and_reaches_a_private_address_only_if_told(tmp_path, allow_private):
    asked, served = [], []

    async def answer(reader, writer):
        served.append(await reader.readuntil(b"\r\n\r\n"))
        writer.write(b"HTTP/1.0 200 OK\r\nContent-Type: text/html\r\n\r\n<h1>News</h1>")
        writer.close()

    async with await asyncio.start_server(answer, "127.0.0.1") as server:
        url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/"
        cast = Cast(agent("a", "reader"), a=[tool("web_fetch", url=url)])
        options = {"allow_private": allow_private, "on_permission": lambda r: asked.append(r.rules) or "once"}
        await play(cast, project(tmp_path, reader="tools: WebFetch"), **options)
    assert asked == [("WebFetch(domain:127.0.0.1)",)] and "web_fetch" not in cast.tools()
    assert ("News" in cast.results("a")[0].content) == bool(served) == bool(allow_private)


async def test_from_a_subfolder_the_repositorys_agents_and_notes_are_found(tmp_path):
    notes = {
        ".claude/CLAUDE.md": "Top. @../docs/style.md",
        "docs/style.md": "Imported.",
        "sub/CLAUDE.local.md": "Local.",
    }
    root = repository(project(tmp_path / "project", helper=""), notes | {".claude/rules/a.md": "Rule."})
    put(Path.home(), {".claude/CLAUDE.md": "Mine.", "secret": "4711"})
    (root / "AGENTS.md").symlink_to(Path.home() / "secret")
    cast = Cast(agent("a", "helper"))
    [warning] = await warnings_of(cast, root / "sub")
    for text in cast.instructions(), cast.instructions("a"):
        assert re.search(r"Mine.*Top.*Imported.*Rule.*Local", text, re.DOTALL) and "4711" not in text
    assert "AGENTS.md: it leads outside the project" in warning


@pytest.mark.guarantee("agent.honest-tools")
async def test_a_fork_is_said_to_lack_what_its_parent_lacks(tmp_path):
    cast = Cast(agent("a", "lead"))
    await play(cast, project(tmp_path, lead="disallowedTools: Bash"))
    assert (told(cast, "fork", "a"), told(cast, "general-purpose", "a")) == ("All tools except bash", "*")


@pytest.mark.guarantee("agent.honest-tools")
@pytest.mark.parametrize("servers", ["[web]", "[web, '']", "[web, '!']"])
async def test_a_named_server_and_a_bound_name_give_the_hosts_tools(tmp_path, servers):
    project(tmp_path, named=f"tools: Read\nmcpServers: {servers}", bound="tools: WebSearch")
    catalog = Catalog.default(tmp_path, bind={"WebSearch": "mcp__web__search"})
    cast = Cast([agent("a", "named"), agent("b", "bound")])
    await play(cast, tmp_path, catalog=catalog, tools=Recorder("mcp__web__search", "mcp__db__drop"))
    assert (told(cast, "named"), told(cast, "bound")) == ("read_file, mcp__web__search", "mcp__web__search")
    assert cast.tools("a") - {"read_file"} == cast.tools("b") == {"mcp__web__search", "ask_parent"}
