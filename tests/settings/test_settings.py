import json
from pathlib import Path

import pytest

from retinue import Catalog
from retinue.protocol import ToolCall
from retinue.settings import Settings, SettingsError

from support.tool_calls import put

pytestmark = pytest.mark.guarantee("permit.settings")

FILE = ".claude/settings.json"
HOOK = {"PreToolUse": [{"hooks": [{"type": "command", "command": '"$CLAUDE_PROJECT_DIR"/check.sh >> log'}]}]}


@pytest.fixture
def root(tmp_path):
    (tmp_path / ".git").mkdir()
    return tmp_path


def permissions(**lists):
    return json.dumps({"permissions": lists})


def load(root, **options):
    return Settings(root, Catalog.default(root), **options)


def verdict(rules, root, tool, **arguments):
    return rules.judge(ToolCall("1", tool, json.dumps(arguments)), root=root).verdict


def shell(rules, *commands):
    return [verdict(rules, ".", "bash", command=command) for command in commands]


def test_a_project_restricts_at_once_and_grants_only_with_trust(root):
    put(Path.home(), {FILE: permissions(allow=["Bash(git:*)"])})
    put(root, {FILE: permissions(allow=["Bash(make)"], deny=["Bash(git push:*)"], defaultMode="acceptEdits")})
    put(root, {".retinue/settings.local.json": permissions(ask=["Bash(git commit:*)"])})
    for trust, granted in ((False, "ask"), (True, "allow")):
        settings = load(root, trust=trust)
        rules = settings.rules()
        assert shell(rules, "git log", "git push", "git commit", "make") == ["allow", "deny", "ask", granted]
        assert verdict(rules, root, "write_file", path="a") == granted
        assert ["--trust" in each for each in settings.warnings()] == ([] if trust else [True])
    assert not load(root).trusted


def test_a_later_files_mode_takes_back_accepted_edits(root):
    put(Path.home(), {FILE: permissions(defaultMode="acceptEdits")})
    assert verdict(load(root).rules(), root, "write_file", path="a") == "allow"
    put(root, {FILE: permissions(defaultMode="default")})
    assert verdict(load(root).rules(), root, "write_file", path="a") == "ask"


def test_the_scripts_that_hooks_and_servers_name_are_known_without_trust(root):
    put(Path.home(), {FILE: json.dumps({"hooks": HOOK}).replace("CLAUDE_PROJECT_DIR", "HOME")})
    put(
        root,
        {FILE: json.dumps({"hooks": HOOK}), ".mcp.json": '{"db": {"command": "node", "args": ["db.js"]}}'},
    )
    assert set(load(root).scripts()) == {Path.home() / "check.sh", root / "check.sh", root / "db.js"}


def test_ask_beats_a_more_specific_allow_and_edit_covers_writing(root):
    put(root, {FILE: permissions(allow=["Bash(ls)"], ask=["Bash"], deny=["Edit"])})
    rules = load(root, trust=True).rules()
    assert shell(rules, "ls") == ["ask"] and rules.hides("write_file")


def test_from_a_subfolder(root):
    put(root, {FILE: permissions(deny=["Read(/app/key)", "Read(./.env)"]), "app/a": ""})
    rules = load(root / "app").rules()
    verdicts = [verdict(rules, root / "app", "read_file", path=path) for path in ("key", ".env", "a")]
    assert verdicts == ["deny", "deny", "allow"]


@pytest.mark.parametrize(
    "text",
    [
        '\ufeff{\r\n"permissions": {"deny": ["Bash"]}}\r\n',
        '{"Permissions": {"Deny": ["bash"], "allow": null}}',
        '{"deny": ["Bash"]}',
        '{"permissions": {"defaultMode": "plan"}}',
    ],
)
def test_a_restriction_binds_however_it_was_saved(root, text):
    put(root, {FILE: text})
    assert load(root).rules().hides("bash")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"permissions": {},\n}', "line [12]"),
        ("[]", "object"),
        ('{"permissions": {"deny": "Bash"}}', "deny"),
        ('{"permissions": {"deny": ["Bash(rm"]}}', "is not a rule"),
        ('{"permissions": {"deny": ["Bash"], "deny": []}}', "twice"),
        ('{"hooks": {"PreToolUse": [{"matcher": "(", "hooks": []}]}}', "matcher"),
        ('{"hooks": {"PreToolUse": [{"command": "x"}]}}', "hooks"),
        pytest.param("[" * 1_000_000, "nested too deeply", id="deep"),
        pytest.param(" " * 2**21, "1 MiB", id="large"),
    ],
)
def test_a_broken_file_is_named_with_its_cause(root, text, cause):
    put(root, {FILE: text})
    with pytest.raises(SettingsError, match=f"{FILE}: .*{cause}"):
        load(root)


@pytest.mark.guarantee("hook.parity")
def test_what_cannot_be_carried_out_is_named(root):
    document = {
        "permissions": {"deny": ["mcp__db__run(drop)", "Agent(model:opus)"], "denny": []},
        "$schema": "",
        "statusLine": {},
        "env": {"ANTHROPIC_MODEL": "x"},
        "hooks": {
            "PreCompact": [],
            "Stop": [{"hooks": [{"type": "prompt"}, {"command": "x", "async": True}]}],
        },
    }
    put(root, {FILE: json.dumps(document)})
    settings = load(root)
    for word in (
        "drop",
        "model:opus",
        "denny",
        "statusLine",
        "ANTHROPIC_MODEL",
        "PreCompact",
        "'prompt'",
        "async",
    ):
        assert sum(word in warning for warning in settings.warnings()) == 1
    assert settings.rules().hides("mcp__db__run")


def agent_file(frontmatter):
    return {".claude/agents/a.md": f"---\ndescription: A.\n{frontmatter}\n---\n"}


@pytest.mark.parametrize(
    ("change", "still_trusted"),
    [
        ({"log": "more", "README.md": "", ".claude/settings.local.json": permissions(deny=["Bash"])}, True),
        ({".claude/settings.local.json": permissions(allow=["Bash"])}, False),
        ({"check.sh": "other"}, False),
        ({".claude/settings.local.json": '{"env": {"PATH": "."}}'}, False),
        ({".claude/settings.local.json": '{"model": "opus"}'}, False),
        ({".claude/settings.local.json": '{"sandbox": {"enabled": false}}'}, False),
        ({".mcp.json": '{"mcpServers": {"db": {"command": "other"}}}'}, False),
        (agent_file("mcpServers:\n  - db:\n      command: db"), False),
        (agent_file(f"hooks: {json.dumps(HOOK)}"), False),
    ],
)
def test_trust_lasts_until_what_the_project_grants_or_runs_changes(root, change, still_trusted):
    servers = {"db": {"command": "db"}}
    put(root, {FILE: json.dumps({"hooks": HOOK}), "check.sh": "", "log": ""})
    put(root, {".mcp.json": json.dumps({"mcpServers": servers})})
    first, before = load(root), set(root.rglob("*"))
    assert first.mcp_servers() == {}
    assert "check.sh" in first.question() and '"db"' in first.question()
    first.remember_trust()
    assert first.hooks() and load(root).mcp_servers() == servers and set(root.rglob("*")) == before
    put(root, change)
    assert (load(root).question() is None) is still_trusted


def test_the_question_cannot_hide_a_line(root):
    put(root, {FILE: permissions(allow=["Bash(rm\x1b[2K\rls)"])})
    assert load(root).question().endswith("allows Bash(rm\\x1b[2K\\rls)")


def limited(root, frontmatter, allow=("Bash", "Edit")):
    put(root, agent_file(frontmatter))
    put(Path.home(), {FILE: permissions(allow=allow)})
    settings = load(root)
    return settings.rules().narrowed(settings.limit(Catalog.default(root).find("a")))


@pytest.mark.parametrize(
    ("frontmatter", "expected"),
    [
        ("tools: Read, Bash(git diff:*)", "allow deny deny"),
        ("disallowedTools: Bash(git push:*)", "allow deny allow"),
        ("permissionMode: plan", "deny deny deny"),
        ("permission: ask", "ask ask ask"),
        ("permission:\n  bash: deny", "deny deny deny"),
        ('permission:\n  bash:\n    "*": ask\n    "git *": allow\n    "git push": deny', "allow deny ask"),
        ('permission:\n  "*": deny\n  bash:\n    "git diff*": allow\n    ls: ask', "allow deny ask"),
    ],
)
def test_an_agent_file_narrows(root, frontmatter, expected):
    assert shell(limited(root, frontmatter), "git diff", "git push", "ls") == expected.split()


@pytest.mark.parametrize(
    ("frontmatter", "expected"),
    [
        ("permissionMode: bypassPermissions", "ask"),
        ("permission: allow", "ask"),
        ("tools: Bash(ls)", "ask"),
        ("permissionMode: dontAsk", "ask"),
    ],
)
def test_an_agent_file_grants_nothing(root, frontmatter, expected):
    assert shell(limited(root, frontmatter, allow=()), "ls") == [expected]


@pytest.mark.parametrize("frontmatter", ["permission:\n  bash: never", "hooks: check.sh"])
def test_an_agent_whose_restrictions_cannot_be_read_is_refused(root, frontmatter):
    with pytest.raises(SettingsError, match=r"a\.md: (permission|hooks)"):
        limited(root, frontmatter)
