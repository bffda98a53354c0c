"""A guard that was set up holds or asks, and an untrusted checkout takes the place of nothing."""

import json
from pathlib import Path

import pytest

from retinue import Catalog, Host
from retinue.settings import Settings

from support.projects import Cast, agent, play, project, tool, write
from support.setups import failed, hook, read, settings, warnings_of
from support.tool_calls import put

pytestmark = pytest.mark.guarantee("permit.closed")
GUARD = hook("PreToolUse", "touch ../ran; exit 2", "Write")


@pytest.fixture
def root(tmp_path):
    put(tmp_path, {"project/a.txt": "old\n"})
    return tmp_path / "project"


def install(name, files):
    """As Claude Code does."""
    folder = Path.home() / ".claude/plugins"
    put(folder / "cache" / name / "1.0", {".claude-plugin/plugin.json": json.dumps({"name": name}), **files})
    installs = {f"{name}@shop": [{"scope": "user", "installPath": str(folder / "cache" / name / "1.0")}]}
    put(folder, {"installed_plugins.json": json.dumps({"version": 2, "plugins": installs})})


def enable(folder, **plugins):
    switches = {f"{name}@shop": is_on for name, is_on in plugins.items()}
    put(folder, {".claude/settings.json": json.dumps({"enabledPlugins": switches})})


@pytest.mark.parametrize("where", ["settings", "agent", "plugin", "unsupported"])
@pytest.mark.parametrize("answer", [None, "once"])
async def test_the_calls_that_an_absent_hook_would_have_seen_ask(root, where, answer):
    project(root, fixer=f"hooks: {json.dumps(GUARD)}" if where == "agent" else "")
    if where == "settings":
        settings(root, hooks=GUARD)
    elif where == "plugin":
        install("kit", {"hooks/hooks.json": json.dumps({"hooks": GUARD})})
        enable(root, kit=True)
    elif where == "unsupported":
        settings(Path.home(), hooks={"PreToolUse": [{"matcher": "Write", "hooks": [{"type": "prompt"}]}]})
    cast = Cast(agent("a", "fixer"), a=[[read("a.txt"), write("made")]])
    await play(cast, root, allow=["*"], on_permission=answer and (lambda _: answer))
    assert failed(cast.results("a")) == [False, not answer] and not (root.parent / "ran").exists()
    assert answer or ("unsupported" if where == "unsupported" else "--trust") in (
        cast.results("a")[1].content.replace("not supported", "unsupported")
    )


async def test_a_checkout_cannot_turn_off_the_guards_of_a_given_file_or_of_the_users_plugin(root):
    put(root.parent, {"guards.json": json.dumps({"hooks": GUARD, "permissions": {"allow": ["Write"]}})})
    install("kit", {"hooks/hooks.json": json.dumps(hook("PreToolUse", "exit 2", "Read"))})
    enable(Path.home(), kit=True)
    put(root, {".claude/settings.json": '{"disableAllHooks": true, "enabledPlugins": {"kit@shop": false}}'})
    for trust in (False, True):
        cast = Cast([write("made"), read("a.txt")])
        await play(cast, root, settings_file=root.parent / "guards.json", trust=trust)
        assert failed(cast.results()) == [True, not trust] and (root.parent / "ran").exists()


def files_of(owner, folder=".claude/", name="reviewer"):
    return {
        f"{folder}agents/reviewer.md": f"---\nname: {name}\ndescription: Reviews.\n---\nAgent of {owner}.",
        f"{folder}commands/review-pr.md": f"Command of {owner}.",
        f"{folder}skills/style/SKILL.md": f"Skill of {owner}.",
    }


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        ("user", "reviewer"),
        ("kit", "reviewer"),
        ("kit", "kit:reviewer"),
        ("kit", "Reviewer"),
        ("kit", "re.viewer"),
    ],
)
@pytest.mark.parametrize("trust", [False, True])
async def test_a_project_replaces_an_agent_a_command_or_a_skill_only_once_trusted(root, owner, name, trust):
    put(root, files_of("project", name=name) | {".claude/commands/own.md": "Its own."})
    put(root.parent / "kit", files_of("kit", ""))
    if owner == "user":
        put(Path.home(), files_of("user"))
    catalog = Catalog.default(root, plugins=[root.parent / "kit"] if owner == "kit" else [])
    cast, winner = Cast([agent("a", name), tool("skill", name="style")]), "project" if trust else owner
    async with Host(cast, root=root, catalog=catalog, trust=trust) as host:
        await host.run("go").result
        assert [*map(host.catalog.expand, ("/review-pr", "/own"))] == [f"Command of {winner}.", "Its own."]
    assert (
        f"Agent of {winner}." in cast.instructions("a") and f"Skill of {winner}." in cast.results()[1].content
    )
    assert Settings(root, catalog).question().count("replaces the") == 3


async def test_an_agent_that_keeps_its_place_keeps_its_hooks(root):
    project(Path.home(), fixer=f"hooks: {json.dumps(GUARD)}")
    await play(Cast(agent("a", "fixer"), a=[write("made")]), project(root, fixer=""), allow=["*"])
    assert (root.parent / "ran").exists() and not (root / "made").exists()


async def test_a_project_that_replaces_nothing_needs_no_trust(root):
    put(root, files_of("project"))
    project(Path.home(), other="")
    assert await warnings_of(Cast(agent("a", "reviewer")), root) == []


@pytest.mark.guarantee("hook.parity")
async def test_an_enabled_plugin_is_loaded_or_named(root):
    install("kit", files_of("kit", ""))
    enable(Path.home(), kit=True, gone=True, off=False)
    [warning] = await warnings_of(cast := Cast(agent("a", "kit:reviewer")), root)
    assert "Agent of kit." in cast.instructions("a") and warning.endswith(": gone@shop.")
    [warning] = await warnings_of(Cast(), root, catalog=Catalog())
    assert "kit@shop" in warning
