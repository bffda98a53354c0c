"""What an agent's file asks of its host, and what a parent is told of it."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from retinue.catalog import Catalog, CatalogError
from retinue.catalog.agent import needs_trust, offers
from retinue.catalog.agent_memory import agent_memory
from retinue.catalog.listing import CHILD_SIZE, ROOT_SIZE, find_agents, list_agents

from support.agent_files import agent_of, problem_of, write_agent

both_readers = pytest.mark.parametrize("first", ["description: A.", "description: Use when: always"])
AVAILABLE = ["read_file", "write_file", "bash", "agent", "mcp__web__find", "deploy"]
KEYS = """
permissionMode: plan # for now
effort: High
memory: project
mcpServers:
  - shelf
permission:
  edit: deny
  bash:
    "git *": allow
hooks:
  Stop:
    - hooks: [{type: command, command: ./check, timeout: 5}]"""


@both_readers
def test_keys_for_the_host(tmp_path, first):
    agent = agent_of(tmp_path, first + KEYS)
    setup = agent.setup
    assert (setup.permission_mode, setup.effort, setup.memory) == ("plan", "high", "project")
    assert (setup.mcp_servers, setup.permission) == (["shelf"], {"edit": "deny", "bash": {"git *": "allow"}})
    assert setup.hooks == {"Stop": [{"hooks": [{"type": "command", "command": "./check", "timeout": "5"}]}]}
    assert agent.memory is True and agent.ignored_keys == ()
    assert agent_of(tmp_path, f"{first}\neffort: lots\nmemory: yes").ignored_keys == ("effort", "memory")
    assert "twice" in problem_of(tmp_path, f"{first}\npermissionMode: default\npermissionMode: plan")


@both_readers
@pytest.mark.parametrize("value", ["[]", "{}", "[worktree]", "\n  - worktree", "\n  kind: worktree"])
def test_an_isolation_that_is_no_word_is_unknown(tmp_path, first, value):
    assert agent_of(tmp_path, f"{first}\nisolation: {value}").isolation not in (None, "worktree")


@pytest.mark.guarantee("catalog.tools")
@both_readers
@pytest.mark.parametrize(
    ("lines", "tools", "only", "never"),
    [
        ("tools: Read, Bash(git diff:*)", ["read_file", "bash"], ("Bash(git diff:*)",), ()),
        ("tools: Bash, Bash(git diff:*)", ["bash"], (), ()),
        ("tools: Agent(a, b)", ["agent"], ("Agent(a, b)",), ()),
        ("tools: Bash(ls)\ntools: Read", [], (), ()),
        ("tools: Bash(ls)\ndisallowedTools: Bash", [], ("Bash(ls)",), ()),
        ("tools: Bash, Write\ndisallowedTools: Bash(rm:*), Write", ["bash"], (), ("Bash(rm:*)",)),
        ("tools: Bash, Write\ndisallowedTools: Bash(rm) and Write(x)", [], (), ()),
        ("tools: Bash\ndisallowedTools: Bash(rm *", [], (), ()),
        ("tools: All", AVAILABLE, (), ()),
    ],
)
def test_entries_with_arguments(tmp_path, first, lines, tools, only, never):
    agent = agent_of(tmp_path, f"{first}\n{lines}")
    assert (real_tools(agent), agent.setup.only, agent.setup.never) == (tools, only, never)
    assert agent.warning is None


def real_tools(agent):
    return [tool for tool in AVAILABLE if offers(agent, tool)]


def test_a_caller_that_checks_only_names_is_not_given_a_limited_tool(tmp_path):
    for lines in ("tools: Bash(ls)", "disallowedTools: Bash(rm:*)"):
        agent = agent_of(tmp_path, f"description: A.\n{lines}")
        assert offers(agent, "bash") and not agent.allows("bash")


@pytest.mark.guarantee("catalog.tools")
@pytest.mark.parametrize(
    ("lines", "tools"),
    [
        ("tools: websearch, Ship", ["mcp__web__find", "deploy"]),
        ("disallowedTools: Web*, Ship", AVAILABLE[:4]),
        ("disallowedTools: WebSearch(x), Ship", AVAILABLE[:4]),
    ],
)
def test_a_bound_name_grants_and_denies_its_tool(tmp_path, lines, tools):
    write_agent(tmp_path / "a.md", f"description: A.\n{lines}")
    agent = Catalog([tmp_path], bind={"WebSearch": "mcp__web__find", "Ship": "deploy"}).find("a")
    assert real_tools(agent) == tools and "Ship" not in agent.unknown_tools


def test_what_is_in_the_project_needs_trust_however_it_was_reached(tmp_path):
    root = tmp_path / "repo/app"
    (root.parent / ".git").mkdir(parents=True)
    for file in ("repo/.claude/agents/a.md", "repo/kit/agents/b.md", "far/agents/c.md", "linked/agents/d.md"):
        write_agent(tmp_path / file)
    (root.parent / "link").symlink_to(tmp_path / "linked")
    write_agent(Path.home() / ".claude/agents/e.md")
    catalog = Catalog.default(root, plugins=[root.parent / "kit", tmp_path / "far", root.parent / "link"])
    assert [agent.name for agent in catalog.agents if needs_trust(agent, root)] == ["a", "kit:b", "link:d"]


@pytest.mark.parametrize("scope", ["user", "project", "local"])
def test_an_agent_finds_what_it_remembered(tmp_path, scope):
    agent = agent_of(tmp_path, f"name: ../x\ndescription: A.\nmemory: {scope}")
    assert agent_memory(agent, tmp_path, trusted=False) is None
    memory = agent_memory(agent, tmp_path, trusted=True)
    home = Path.home() if scope == "user" else tmp_path
    assert memory.folder == home / f".claude/agent-memory{'-local' * (scope == 'local')}/---x"
    memory.remember("Tabs here.")
    memory.remember("filler\n" * 200 + "The end.")
    text = agent_memory(agent, tmp_path, trusted=True).text
    assert "Tabs here." in text and "The end." not in text and "only its start" in text
    memory.remember("Spaces.", replace=True)
    assert agent_memory(agent, tmp_path, trusted=True).text.endswith("says:\n\nSpaces.")


def test_agents_side_by_side_lose_none_of_each_others_notes(tmp_path):
    agent = agent_of(tmp_path, "description: A.\nmemory: project")
    agent_memory(agent, tmp_path, trusted=True).remember("Outdated.")
    memories = [agent_memory(agent, tmp_path, trusted=True) for _ in range(40)]

    def work(number):
        memories[number].remember(f"Draft {number}.")
        return memories[number].remember(f"Note {number}.", replace=True)

    with ThreadPoolExecutor(8) as pool:
        said = list(pool.map(work, range(40)))
    lines = (memories[0].folder / "MEMORY.md").read_text().splitlines()
    assert sorted(lines) == sorted(f"Note {number}." for number in range(40))
    assert sum("others have added" in each for each in said) >= 39


def test_a_full_disk_leaves_a_memory_as_it_was(tmp_path, monkeypatch):
    def full(*_):
        raise OSError("No space left on device")

    memory = agent_memory(agent_of(tmp_path, "description: A.\nmemory: project"), tmp_path, trusted=True)
    memory.remember("Tabs here.")
    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(OSError, match="No space"):
        memory.remember("Spaces.", replace=True)
    assert [file.read_text() for file in memory.folder.iterdir()] == ["Tabs here.\n"]


def test_a_projects_memory_is_not_behind_a_link(tmp_path):
    agent = agent_of(tmp_path, "description: A.\nmemory: project")
    memory = agent_memory(agent, tmp_path, trusted=True)
    (tmp_path / ".claude").symlink_to(Path.home())
    for use in (lambda: memory.remember("x"), lambda: agent_memory(agent, tmp_path, trusted=True)):
        with pytest.raises(CatalogError, match="link"):
            use()


@pytest.mark.guarantee("agent.honest-tools")
@pytest.mark.parametrize(
    ("lines", "told"),
    [
        ("tools: Read, WebFetch, WebSearch", "read_file"),
        ("tools: WebSearch", "none"),
        ("tools: all", "*"),
        ("tools: mcp__web, Bash(git diff:*)", "Bash(git diff:*), mcp__web__find"),
        ("disallowedTools: Write, WebFetch, Bash(rm:*)", "All tools except write_file, Bash(rm:*)"),
        ("disallowedTools: '*'", "none"),
    ],
)
def test_a_parent_is_told_only_of_real_tools(tmp_path, lines, told):
    agent = agent_of(tmp_path, f"description: A.\n{lines}")
    assert list_agents([agent], AVAILABLE, CHILD_SIZE, real_tools) == f"- helper: A. (Tools: {told})"


@pytest.mark.guarantee("agent.description")
@pytest.mark.parametrize("count", [20, 200, 600])
def test_a_listing_keeps_its_size_and_every_agent_can_be_found(tmp_path, count):
    for n in range(count):
        write_agent(tmp_path / f"specialist-{n}.md", f"description: Knows topic{n}x. {'And more. ' * 50}")
    agents = Catalog([tmp_path]).agents
    for size in (500, CHILD_SIZE, ROOT_SIZE):
        listed = list_agents(agents, AVAILABLE, size, real_tools)
        assert len(listed) <= size and "general-purpose" in listed
        assert listed.count("specialist-") == count or "keywords" in listed
    for n in range(0, count, 19):
        assert find_agents(agents, f"Topic{n}x expert").startswith(f"- specialist-{n}: Knows")
