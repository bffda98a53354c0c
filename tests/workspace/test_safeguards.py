"""What asks, and what need not, beyond the rules. None of this needs a real sandbox."""

import json
import re
from pathlib import Path
from threading import Event

import pytest

from retinue import Host, Policy, Sandbox, ToolRegistry, Workspace
from retinue.protocol import ToolCall
from retinue.settings.sandbox_block import read_block, under_blocks
from retinue.tools.rules import Rules
from retinue.tools.safeguards import safeguarded
from retinue.tools.sandbox import Shell
from retinue.workspace.paths import Bounds
from retinue.workspace.sandbox import seatbelt
from retinue.workspace.sandbox.fence import Fence

from support.projects import Cast, agent, play, tool, write
from support.tool_calls import Recorder, fails, put, succeeds

SECRET = "the-planted-secret-0123456789"


@pytest.fixture
def root(tmp_path):
    put(tmp_path, {"project/a.txt": "a\n", "project/src/b.py": "", "elsewhere/key": SECRET})
    return tmp_path / "project"


@pytest.fixture
def no_sandbox(monkeypatch):
    monkeypatch.setattr("retinue.processes.launcher._working_launcher", lambda path: ())


@pytest.fixture
def verdict(root, monkeypatch):
    """On a command, where a sandbox could be had."""
    monkeypatch.setattr("retinue.processes.launcher._working_launcher", lambda path: ("bwrap",))
    (root / "src/link").symlink_to("../../elsewhere")

    def judge(command, rules=None, **terms):
        call = ToolCall("1", "bash", json.dumps({"command": command}))
        return safeguarded(rules or Rules(), Shell(**terms), call, (), root).verdict

    return judge


def bash(command):
    return tool("bash", command=command)


@pytest.mark.parametrize(
    "command",
    [
        "ls -la . {root}/src 2>/dev/null",
        "cd {root} && git diff $(git merge-base main HEAD)..HEAD~1 | head -20",
        "grep -rn '/api/users' --include='*.py' . | sort | uniq -c",
        "cd src && cat *.py ../project/nothing",
        "sed -n '1,20p' a.txt",
    ],
)
def test_everyday_reading_runs_unasked_in_a_sandbox_and_only_there(verdict, root, command):
    command = command.format(root=root)
    assert verdict(command) == "allow"
    assert verdict(command, sandbox=None) == verdict(command, Rules(ask="Bash")) == "ask"
    assert verdict(command, Rules(deny="Read")) == "ask"
    assert verdict(command, Rules(default="deny")) == "deny"


@pytest.mark.parametrize(
    "command",
    [
        *(f"cat {path}" for path in ("../elsewhere/key", "~/key", "src/link/key", "src/*/k*", "$(echo x)")),
        *("cat {..,x}/elsewhere/key", "cat .*/elsewhere/key", "cd src; cat link/key", "cd; ls", "cd -; ls"),
        *("grep -R a .", "grep -f../elsewhere/key a.txt", "find -L .", "sort --files0-from=a.txt"),
        *("cat a.txt > b", "find . -delete", "sort -uo a.txt a.txt", "uniq a.txt b", "sed -n '1w b' a.txt"),
        *("git diff --output=x", "git branch -D main", "git -C src status", "cd src && git status", "env"),
        *("./ls", "PATH=. ls", "ls; make", "sed -n 1p a.txt -e 'e id'", "cat <(ls)"),
    ],
)
def test_what_writes_or_reads_beyond_the_root_still_asks(verdict, command):
    assert verdict(command) == "ask"


def test_git_shows_no_history_unasked_where_a_file_is_denied(verdict):
    rules = Rules(deny="Read(secrets/**)")
    harmless = ["git status --short", "git log --oneline -5", "git diff", "git diff -- a.txt"]
    assert {verdict(command, rules) for command in harmless} == {"allow"}
    telling = ["git log -p", "git show HEAD:secrets/a", "git diff HEAD~5", "git diff --text", "git status -v"]
    assert {verdict(command, rules) for command in telling} == {"ask"}


async def test_an_applications_own_bash_is_not_taken_for_a_sandboxed_one(verdict, root):
    await play(Cast(bash("ls")), root, tools=(own := Recorder("bash")))
    assert own.batches == []


@pytest.mark.guarantee("sandbox.absent")
@pytest.mark.parametrize("rule", ["Read(./.env)", "Edit(./a.txt)"])
async def test_with_no_sandbox_a_denied_path_makes_allowed_commands_ask(root, no_sandbox, rule):
    options = {"allow": ["Bash"], "deny": [rule]}
    await play(cast := Cast(agent("a"), a=[bash("touch made")]), root, **options)
    assert (
        re.search("bubblewrap.*--no-sandbox", cast.results("a")[0].content) and not (root / "made").exists()
    )

    await play(Cast(bash("touch approved")), root, on_permission=lambda _: "once", **options)
    await play(Cast(bash("touch waived")), root, sandbox=False, **options)
    await play(Cast(bash("touch unguarded")), root, allow=["Bash"])
    assert all((root / name).exists() for name in ("approved", "waived", "unguarded"))


@pytest.mark.guarantee("sandbox.absent")
async def test_a_policy_that_cannot_see_the_workspace_fails_closed_too(root, no_sandbox):
    policy = Policy(ToolRegistry(Workspace(root)), allow=["Bash"], deny=["Read(a.txt)"], root=root)
    assert "sandbox=False" in await fails(policy, "bash", command="cat a.txt")


@pytest.mark.guarantee("sandbox.absent")
async def test_settings_that_enable_the_sandbox_and_allow_bash_get_both_or_neither(root, no_sandbox):
    document = {"sandbox": {"enabled": True}, "permissions": {"allow": ["Bash"]}}
    put(root, {".claude/settings.json": json.dumps(document)})
    result = await play(Cast(bash("touch made")), root, trust=True)
    assert len(result.denials) == 1 and not (root / "made").exists()

    put(root, {".claude/settings.json": json.dumps({"sandbox": {"failIfUnavailable": True}})})
    with pytest.raises(ValueError, match="failIfUnavailable"):
        Host(Cast(), root=root)


def test_each_key_of_the_sandbox_block_is_honoured_or_named(root):
    warnings = []
    network = {"allowedDomains": ["example.com"], "allowLocalBinding": True}
    block = read_block({"enabled": True, "network": network, "other": 1}, root, warnings.append)
    assert [word in " ".join(warnings) for word in ("allowLocalBinding", "other", "domains")] == [True] * 3
    shell = under_blocks(Shell(), [block], [block])
    assert (shell.auto_allow, shell.sandbox.network) == (True, False)

    wide = {"enabled": False, "network": {"allowedDomains": ["*"]}, "excludedCommands": ["docker"]}
    block = read_block(wide | {"autoAllowBashIfSandboxed": True}, root, warnings.append)
    assert under_blocks(Shell(), [block], []) == Shell() and len(list(block.wishes())) == 4
    with pytest.raises(ValueError, match=r"sandbox.*enabled"):
        read_block({"enabled": "no"}, root, warnings.append)


@pytest.mark.parametrize("make", [lambda: Sandbox(network=["a.test"]), lambda: Workspace(".", sandbox="no")])
def test_an_option_that_could_be_misread_is_refused(make):
    with pytest.raises(TypeError):
        make()


@pytest.mark.guarantee("permit.protected")
async def test_a_write_to_what_grants_or_runs_later_asks_every_time(root):
    hook = {"type": "command", "command": "$CLAUDE_PROJECT_DIR/tools/check.sh"}
    put(root, {".claude/settings.json": json.dumps({"hooks": {"PostToolUse": [{"hooks": [hook]}]}})})
    (root / ".githooks").symlink_to("src")
    (root / "agents").symlink_to(".claude/agents")
    names = [".mcp.json", ".claude/agents/a.md", ".husky/pre-commit", "app/.ENVRC", "tools/check.sh"]
    names += ["src/pre-commit", "agents/b.md"]
    result = await play(Cast([*map(write, names), write("plain.txt")]), root, allow=["*"])
    assert len(result.denials) == len(names) and not any((root / name).exists() for name in names)

    asked = []
    cast = Cast(write(".envrc", "1"), write(".envrc", "2"))
    await play(cast, root, allow=["*"], on_permission=lambda request: asked.append(request) or "always")
    assert len(asked) == 2 and (root / ".envrc").read_text() == "2"


@pytest.mark.guarantee("sandbox.secrets")
async def test_no_secret_reaches_a_command_unless_it_is_passed_by_name(root, monkeypatch):
    names = ["GITHUB_TOKEN", "AWS_SECRET_ACCESS_KEY", "NPM_TOKEN", "PGPASSWORD", "stripe_key", "SENTRY_DSN"]
    secrets = dict.fromkeys(names, SECRET) | {
        "DATABASE_URL": f"postgresql://app:{SECRET}@db.test/app",
        "REDIS_URL": f"redis://:{SECRET}@cache.test",
        "FEED": f"https://feed.test/?access_token={SECRET}",
    }
    ordinary = {"TOKENIZERS_PARALLELISM": "kept", "GIT_AUTHOR_NAME": "kept", "API": "ssh://git@kept:22/a"}
    for name, value in (secrets | ordinary | {"CI_TOKEN": "kept-as-it-is-passed"}).items():
        monkeypatch.setenv(name, value)
    put(root, {"log": f"401 for {SECRET}"})
    await play(cast := Cast(bash("env"), bash("cat log")), root, allow=["Bash"], pass_env=["CI_TOKEN"])
    variables, log = (result.content for result in cast.results())
    assert not any(f"{name}=" in variables for name in secrets) and variables.count("kept") == 4
    assert log == "401 for [key removed]"


@pytest.mark.guarantee("sandbox.secrets")
async def test_git_still_starts_without_a_secret_in_its_configuration_variables(root, monkeypatch):
    for name, value in {
        "COUNT": "1",
        "KEY_0": "http.extraheader",
        "VALUE_0": "AUTHORIZATION: basic a",
    }.items():
        monkeypatch.setenv(f"GIT_CONFIG_{name}", value)
    assert "basic" not in await succeeds(Workspace(root), "bash", command="env; git config --list")


def test_the_profile_for_macos_has_paths_only_as_parameters_and_the_deepest_last(root, tmp_path):
    put(root, {'x") (allow default/.envrc': ""})
    put(Path.home(), {".ssh/key": ""})
    fence = Fence(Bounds(root, ()), Shell(), Sandbox(), Event())
    _, profile, *parameters = seatbelt.arguments(fence, tmp_path, {})
    assert str(tmp_path) not in profile
    for name, path in (each.split("=", 1) for each in parameters[1::2]):
        profile = profile.replace(f'(param "{name}")', path)
    assert (
        profile.index(f"file-write* (subpath {root})") < profile.index("/.envrc)")
        and "network" not in profile
    )
    assert f"(deny file-read-data file-write* (subpath {Path.home()}/.ssh))" in profile


def test_the_profile_for_macos_names_what_does_not_exist_yet(root, tmp_path):
    with Rules(deny="Edit(*.lock),Read(./app/[ab]?/key)").in_force():
        fence = Fence(Bounds(root, ()), Shell(), Sandbox(), Event())
    values = (each.partition("=")[2] for each in seatbelt.arguments(fence, tmp_path, {})[3::2])
    refused = re.compile("|".join(value for value in values if value.startswith("^")))
    guarded = [".mcp.json", "a/b/.Claude/c", "a/.git/hooks/b", "a/b.lock", "app/b1/key"]
    free = ["amcp.json", "a/b.lock.txt", "app/c1/key", ".git/index"]
    assert [name for name in guarded + free if refused.match(f"{root}/{name}")] == guarded
