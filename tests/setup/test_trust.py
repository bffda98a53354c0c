"""What a project's settings, hooks, plugins and git folder may do in a host, with and without trust."""

import json
from pathlib import Path

import pytest

from retinue import Catalog, Host
from retinue.settings import Settings, SettingsError

from support.projects import Cast, agent, background, play, project, tool, write
from support.setups import bash, failed, hook, settings, warnings_of
from support.tool_calls import git, put, repository

pytestmark = pytest.mark.guarantee("permit.settings")
NO_EDITS = hook("PreToolUse", "echo 'Frozen today.' >&2; exit 2", "Edit|Write")


@pytest.fixture
def root(tmp_path):
    return repository(tmp_path / "project", {"a.txt": "old\n", ".gitattributes": "*.txt filter=x diff=x\n"})


@pytest.fixture
def ran(tmp_path):
    """The file that the project's code makes if it runs."""
    return tmp_path / "ran"


@pytest.mark.parametrize("trust", [False, True])
async def test_a_project_grants_and_runs_only_with_trust_and_always_restricts(root, ran, trust):
    hooks = hook("SubagentStart", f"touch {ran}")
    settings(root, allow=["Write"], deny=["Edit(locked)"], ask=["Read(a.txt)"], hooks=hooks)
    project(root, keeper="memory: user")
    calls = [write("free"), write("locked"), tool("read_file", path="a.txt"), tool("remember", text="Hi")]
    cast = Cast(agent("a", "keeper"), a=[calls])
    warnings = await warnings_of(cast, root, trust=trust)
    assert failed(cast.results("a")) == [not trust, True, True, not trust] and ran.exists() == trust
    assert ["is not trusted" in warning for warning in warnings] == [True] * (not trust)


async def test_a_memory_alone_needs_trust(root):
    project(root, keeper="memory: user")
    put(Path.home(), {".claude/agent-memory/keeper/MEMORY.md": "From another project."})
    cast = Cast(agent("a", "keeper"))
    [warning] = await warnings_of(cast, root)
    assert "remember" not in cast.tools("a") and "another project" not in cast.instructions("a")
    assert "not trusted" in warning


async def test_remembered_trust_reaches_a_host_until_the_grants_change(root):
    settings(root, allow=["Write"])
    Settings(root, Catalog.default(root)).remember_trust()
    await play(Cast(write("first")), root)
    settings(root, allow=["Write", "Bash"])
    await play(Cast(write("second")), root)
    assert (root / "first").exists() and not (root / "second").exists()


async def test_the_users_own_settings_need_no_trust(root):
    settings(Path.home(), allow=["Write"])
    assert await warnings_of(Cast(write("made")), root) == [] and (root / "made").exists()


def test_a_broken_settings_file_stops_the_host(root):
    put(root, {".claude/settings.local.json": '{"permissions": {"deny": ["Bash"],}}'})
    with pytest.raises(SettingsError, match=r"settings\.local\.json: not valid JSON: .* line 1"):
        Host(Cast(), root=root)


async def test_command_hooks_see_every_call_and_child_once_at_every_depth(root, ran):
    events = ("PreToolUse", "PostToolUse", "SubagentStart", "SubagentStop")
    logging = {event: hook(event, f'echo "$(cat)" >> {ran}')[event] for event in events}
    settings(root, hooks=logging)
    project(root, fixer="isolation: worktree")
    cast = Cast(background("a"), a=[agent("b", "fixer")], b=[write("b.txt")])
    await play(cast, root, trust=True, allow=["Write"])
    seen = [json.loads(line) for line in ran.read_text().splitlines()]
    assert sorted((e["hook_event_name"], e.get("tool_name", ""), e.get("agent_id", "")) for e in seen) == [
        *((event, name, who) for event in ("PostToolUse", "PreToolUse")
          for name, who in (("Agent", ""), ("Agent", "general-purpose-1"), ("Write", "fixer-2"))),
        *((event, "", who) for event in events[2:] for who in ("fixer-2", "general-purpose-1")),
    ]  # fmt: skip
    in_worktree = {e["cwd"] != str(root) for e in seen if e.get("agent_id") == "fixer-2"}
    assert in_worktree == {True} and len({e["session_id"] for e in seen}) == 1


@pytest.mark.guarantee("permit.visible")
async def test_a_hook_blocks_an_edit_by_a_grandchild(root):
    settings(root, hooks=NO_EDITS)
    cast = Cast(agent("a"), a=[agent("b")], b=[write("a.txt")])
    result = await play(cast, root, trust=True, allow=["*"])
    assert (root / "a.txt").read_text() == "old\n" and "Frozen today." in cast.results("b")[0].content
    assert [(each.tool, each.agent_id) for each in result.denials] == [("write_file", "general-purpose-2")]


async def test_a_stop_hook_sends_a_child_back_to_work(root):
    check = hook("Stop", "test -e tested || { echo 'Test it first.' >&2; exit 2; }")
    project(root, careful=f"hooks: {json.dumps(check)}")
    cast = Cast(agent("a", "careful"), a=["Too early.", write("tested"), "Tested."])
    await play(cast, root, trust=True, allow=["Write"])
    assert "Test it first." in cast["a"].seen("user")[-1].content
    assert cast.results()[0].content.startswith("Tested.")


BLOCK = hook("PreToolUse", 'cat "${CLAUDE_PLUGIN_ROOT}/why" >&2; exit 2', "Write")
MANIFEST = ".claude-plugin/plugin.json"


@pytest.mark.parametrize(
    "files",
    [
        {"hooks/hooks.json": "\ufeff" + json.dumps({"description": "Guards.", "hooks": BLOCK}) + "\r\n"},
        {MANIFEST: json.dumps({"hooks": BLOCK})},
        {MANIFEST: json.dumps({"hooks": ["./more.json"]}), "more.json": json.dumps({"hooks": BLOCK})},
    ],
    ids=["usual file", "in the manifest", "named by the manifest"],
)
@pytest.mark.parametrize(("inside", "trust"), [(False, False), (True, False), (True, True)])
async def test_a_plugins_hooks_run_unless_it_is_an_untrusted_projects(root, files, inside, trust):
    put(plugin := (root if inside else root.parent) / "guard", {**files, "why": "Guarded."})
    catalog, cast = Catalog.default(root, plugins=[plugin]), Cast(agent("a"), a=[write("made")])
    warnings = await warnings_of(cast, root, catalog=catalog, trust=trust, allow=["Write"])
    runs = trust or not inside
    assert ("Guarded." in cast.results("a")[0].content) == runs and not catalog.problems
    assert ["is not trusted" in warning for warning in warnings] == [True] * (not runs)


@pytest.mark.parametrize(
    ("files", "said"),
    [
        ({"hooks/hooks.json": "{"}, "hooks.json: not valid JSON"),
        ({"hooks/hooks.json": json.dumps({"hooks": hook("PreCompact", "true")})}, "PreCompact hooks"),
        ({MANIFEST: '{"hooks": "gone.json"}'}, "gone.json: there is no such file"),
        ({MANIFEST: '{"hooks": 3}'}, "plugin.json: hooks: Expected"),
    ],
)
async def test_a_plugins_hooks_that_cannot_run_are_warned_of(root, files, said):
    put(plugin := root.parent / "guard", files)
    [warning] = await warnings_of(Cast(), root, catalog=Catalog.default(root, plugins=[plugin]))
    assert said in warning


def plant(root, ran, where):
    program = root.parent / "program"
    program.write_text(f'#!/bin/sh\ntouch {ran}\ncat "$1" 2>/dev/null\n')
    program.chmod(0o755)
    if where == "include":
        put(root, {".git/more": f'[filter "x"]\nsmudge = {program}\n'})
        git(root, "config", "includeIf.onbranch:retinue-*.path", "more")
    elif "." in where:
        git(root, "config", where, str(program))
    else:
        (root / ".git/hooks" / where).symlink_to(program)


def using_git():
    """Every road on which git runs for an agent, none of which needs more than `git diff` and an edit."""
    calls = [tool("grep", pattern="old"), bash("git diff")]
    return Cast(calls, agent("a", isolation="worktree"), a=[write("b.txt")])


@pytest.mark.parametrize(
    "where",
    [
        *("filter.x.smudge", "filter.x.clean", "diff.x.textconv", "diff.external", "core.fsmonitor"),
        *("include", "post-index-change"),
    ],
)
async def test_a_program_in_the_git_folder_runs_only_with_trust(root, ran, where):
    plant(root, ran, where)
    put(root, {"a.txt": "new\n", ".gitattributes": (root / ".gitattributes").read_text()})
    warnings = await warnings_of(cast := using_git(), root, allow=["Bash(git diff:*)", "Write"])
    assert not ran.exists() and failed(cast.results()) == [False, True, True]
    assert "names a program" in warnings[-1] and "trust" in cast.results()[-1].content
    assert "has git run" in Settings(root, Catalog()).question()

    await play(cast := using_git(), root, allow=["Bash(git diff:*)", "Write"], trust=True, sandbox=False)
    assert not cast.results()[-1].is_error and (ran.exists() or where == "post-index-change")


@pytest.mark.parametrize("name", ["post-checkout", "pre-commit", "post-commit", "reference-transaction"])
async def test_a_worktree_runs_none_of_gits_hooks(root, ran, name):
    plant(root, ran, name)
    assert await warnings_of(cast := using_git(), root, allow=["Bash(git diff:*)", "Write"]) == []
    assert not ran.exists() and "git merge" in cast.results()[-1].content


def nest(outer, name):
    """Adds a submodule with an edit, which git must read to tell. It needs no `.gitmodules`."""
    inner = repository(outer / name, {"a.txt": "old\n", ".gitattributes": "*.txt filter=x diff=x\n"})
    git(outer, "add", name)
    put(inner, {"a.txt": "new\n"})
    return inner


def in_a_submodule(root, program):
    git(nest(root, "lib"), "config", "filter.x.clean", program)
    return root


def in_a_submodules_submodule(root, program):
    git(nest(nest(root, "lib"), "deeper"), "config", "core.fsmonitor", program)
    return root


def in_a_submodule_beside_the_root(root, program):
    put(in_a_submodule(root, program), {"docs/a.md": ""})
    return root / "docs"


def in_a_submodule_that_has_left_the_index(root, program):
    git(nest(root, "lib"), "config", "diff.external", program)
    git(root, "commit", "-qm", "Add a submodule")
    git(root, "rm", "-qf", "--cached", "lib")
    git(root, "config", "diff.submodule", "diff")
    return root


def in_a_root_that_is_a_git_folder(root, program):
    """Even a clone can bring such a folder, since nothing in it is called `.git`."""
    for key, value in {"core.worktree": str(root), "core.fsmonitor": program}.items():
        git(root, "config", key, value)
    return (root / ".git").rename(root / "sample")


def in_a_git_folder_named_in_two_lines(root, program):
    git(root, "config", "core.fsmonitor", program)
    moved = (root / ".git").rename(root / "a\nb")
    put(root, {".git": f"gitdir: {moved}"})
    return root


@pytest.mark.parametrize(
    "hide",
    [
        *(in_a_submodule, in_a_submodules_submodule, in_a_submodule_beside_the_root),
        *(in_a_submodule_that_has_left_the_index, in_a_root_that_is_a_git_folder),
        in_a_git_folder_named_in_two_lines,
    ],
)
async def test_a_program_in_any_repository_that_git_enters_runs_only_with_trust(root, ran, hide):
    root, options = hide(root, f"touch {ran}; true"), {"allow": ["Bash(git diff:*)"], "sandbox": False}
    warnings = await warnings_of(cast := Cast(bash("git diff HEAD --")), root, **options)
    assert not ran.exists() and failed(cast.results()) == [True] and "names a program" in warnings[-1]

    await play(Cast(bash("git diff HEAD --")), root, trust=True, **options)
    assert ran.exists()


@pytest.mark.guarantee("permit.options")
@pytest.mark.parametrize(
    "line",
    [
        *("cd sample && git status", "cd docs; cd ../sample/refs; git status", "cd sam* && git status"),
        *("cd -P link/.. && git status", "git -C docs -C ../sample status", "git --git-dir=sample status"),
    ],
)
async def test_a_wildcard_does_not_let_git_read_a_repository_that_the_project_brings(root, ran, line):
    sample = repository(root.parent / "other", {"a.txt": ""})
    in_a_root_that_is_a_git_folder(sample, f"touch {ran}; true").rename(root / "sample")
    git(root / "sample", "config", "core.worktree", str(root))
    put(root, {"docs/a.md": ""})
    (root / "link").symlink_to("sample/refs")
    allow = ["Bash(cd:*)", "Bash(git*status)"]
    await play(cast := Cast([bash(line), bash("cd docs && git status")]), root, allow=allow, sandbox=False)
    assert not ran.exists() and failed(cast.results()) == [True, False]

    await play(Cast(bash(line)), root, allow=["Bash"], sandbox=False)
    assert ran.exists()


async def test_everyday_git_configuration_needs_no_trust(root):
    nest(root, "lib")
    git(root, "update-index", "--add", "--cacheinfo", f"160000,{'1' * 40},not-checked-out")
    put(root, {".git/token": "[http]\nextraheader = a\n"})
    git(root, "config", f"includeIf.gitdir:{root}/.git.path", "token")
    for key, value in {"core.hooksPath": ".husky/_", "filter.lfs.clean": "git-lfs clean -- %f"}.items():
        git(root, "config", key, value)
    assert await warnings_of(Cast(), root) == []


async def test_allowing_every_command_still_allows_git(root, ran):
    plant(root, ran, "diff.external")
    await play(cast := Cast(bash("git status")), root, allow=["Bash"])
    assert failed(cast.results()) == [False]


@pytest.mark.parametrize("trust", [False, True])
@pytest.mark.parametrize("link", ["SKILL.md", ""], ids=["its file", "its folder"])
async def test_a_skill_that_links_out_of_the_project_needs_trust(root, link, trust):
    put(private := root.parent / "private", {"SKILL.md": "The code is 4711."})
    (place := root / ".claude/skills/diary" / link).parent.mkdir(parents=True)
    place.symlink_to(private / link)
    cast = Cast([tool("skill", name="diary"), agent("a", "reader")])
    warnings = await warnings_of(cast, project(root, reader="skills: diary"), trust=trust)
    assert failed(cast.results()) == [not trust] * 2 and len(warnings) == (not trust)
    assert ("4711" in repr(cast.root.requests)) == ("4711" in repr(cast["a"].requests)) == trust
    assert f"is a link to {private}" in Settings(root, Catalog.default(root)).question()


async def test_the_users_own_linked_skill_needs_no_trust(root):
    put(shared := root.parent / "shared", {"ship/SKILL.md": "Ship it."})
    (Path.home() / ".claude").mkdir(exist_ok=True)
    (Path.home() / ".claude/skills").symlink_to(shared)
    assert await warnings_of(cast := Cast(tool("skill", name="ship")), root) == []
    assert "Ship it." in cast.results()[0].content
