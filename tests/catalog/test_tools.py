import pytest

from support.agent_files import agent_of

pytestmark = pytest.mark.guarantee("catalog.tools")

FILES = {"read_file", "write_file", "edit_file", "multi_edit"}
DELEGATION = {"agent", "task", "task_wait", "task_stop", "task_answer", "send_message"}
SHELF = {"mcp__shelf__find", "mcp__shelf__lend"}
MCP = SHELF | {"mcp__shelf2__find"}
ALL = FILES | DELEGATION | MCP | {"bash", "web_fetch", "web_search", "deploy"}


@pytest.fixture(params=["Does a job.", "Use when: always"], ids=["yaml", "lenient"])
def agent(request, tmp_path):
    return lambda lines: agent_of(tmp_path, f"description: {request.param}\n{lines}")


@pytest.mark.parametrize(
    ("lines", "allowed"),
    [
        *((blank, ALL) for blank in ("", "tools:", "tools: ''", "tools: null", "tools: *", "tools: ['*']")),
        *(
            (f"tools: {none}", set())
            for none in ("[]", "none", "false", "{}", "Bash(git:*)", "deploy", "No Bash")
        ),
        ("tools: Agent(a, Bash)", set()),
        ("tools:\n  - Bash(git: *)", set()),
        ("tools: All tools except Write, Edit", set()),
        ("tools: !Bash", set()),
        ("tools: Read (not Write, Edit), Bash", {"bash"}),
        ("tools: Read, but never Write, Bash", {"read_file"}),
        ("tools: Read NotebookEdit Bash(git log:*)", {"read_file"}),
        ("tools: read_file; bash", {"read_file", "bash"}),
        ("tools: ['*', '!Bash']", ALL - {"bash"}),
        ("tools: *, except Bash", ALL - {"bash"}),
        ("tools:\n  bash: false", ALL - {"bash"}),
        ("tools: Task", DELEGATION),
        ("tools: SendMessage", {"send_message"}),
        ("tools: mcp__shelf", SHELF),
        ("tools: mcp__shelf__*", SHELF),
        ("tools: mcp__shelf__find", {"mcp__shelf__find"}),
        ("tools: mcp__*\ndisallowedTools: mcp__shelf", MCP - SHELF),
        ("tools: Read, Bash\ndisallowedTools: Bash(rm:*)", {"read_file"}),
        ("tools: Agent\ndisallowedTools: SendMessage", DELEGATION - {"send_message"}),
        ("disallowedTools: Agent(Explore)", ALL - DELEGATION),
        ("disallowedTools: task", ALL - DELEGATION),
        ("disallowedTools: *", set()),
        ("disallowedTools: mcp__*", ALL - MCP),
        ("disallowedTools: MCP__Shelf__*", ALL - SHELF),
        ("disallowedTools: Web*", ALL - {"web_fetch", "web_search"}),
        ("disallowedTools: deploy", ALL - {"deploy"}),
        ("disallowedTools: Bash(rm *), Bash(cat read)", ALL - {"bash"}),
        ("disallowedTools: Bash(rm *, Write", ALL - {"bash", "write_file"}),
        ("disallowed-tools: Write and Edit.", ALL - FILES | {"read_file"}),
        ("disallowedTools: Bash\ndisallowedTools: Write", ALL - {"bash", "write_file"}),
    ],
)
def test_allows(agent, lines, allowed):
    assert set(filter(agent(lines).allows, ALL)) == allowed


def test_names_map_in_order_without_repeats(agent):
    written = (
        "Write, Read, Edit, MultiEdit, Bash, Glob, Grep, LS, WebFetch, WebSearch, TodoWrite, Skill, Task"
    )
    assert agent(f"tools: {written}, Agent, SendMessage, AskUserQuestion, ExitPlanMode, read_file").tools == (
        *("write_file", "read_file", "edit_file", "bash", "glob", "grep", "list_files", "web_fetch"),
        *("web_search", "todo_write", "skill", "agent", "send_message", "ask_user", "exit_plan_mode"),
    )


def test_unknown_names_are_listed_and_warned_of(agent):
    bare = agent("tools: Loom(git:*), Abacus\ndisallowedTools: NotebookEdit, Write(*.py)")
    assert (bare.tools, bare.disallowed) == ((), ("write_file",))
    assert bare.unknown_tools == ("Loom(git:*)", "Abacus", "NotebookEdit")
    assert "Loom(git:*), Abacus" in bare.warning
    assert agent("tools: Read, Abacus").warning is None
    assert agent("tools: []").warning is None
