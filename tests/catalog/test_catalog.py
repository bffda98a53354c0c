import json
from pathlib import Path

import pytest

from retinue.catalog import DEFAULT_AGENT, Catalog, CatalogError, Shadowed
from retinue.catalog.notes import read_notes

from support.agent_files import agent_of, catalog_of, write_agent


def names(catalog):
    return [agent.name for agent in catalog.agents]


def write_plugin(folder, **manifest):
    (folder / ".claude-plugin").mkdir(parents=True)
    (folder / ".claude-plugin/plugin.json").write_text(json.dumps(manifest), encoding="utf-8-sig")
    return folder


@pytest.mark.guarantee("catalog.files")
def test_own_files_come_before_sub_folders(tmp_path):
    for path in ("z.md", "b.MD", "a/y.md", "a/a/x.md", "c/w.md", ".h.md", ".git/v.md", "notes.txt"):
        write_agent(tmp_path / path)
    catalog = Catalog([tmp_path / "absent", tmp_path], builtins=False)
    assert (names(catalog), catalog.problems) == (["b", "z", "y", "x", "w"], ())


@pytest.mark.guarantee("catalog.files")
def test_the_earlier_agent_keeps_a_name(tmp_path):
    write_agent(tmp_path / "one/Plan.md")
    second = write_agent(tmp_path / "two/Plan.md")
    write_agent(tmp_path / "kit/agents/Plan.md")
    catalog = Catalog([("mine", tmp_path / "one"), ("team", tmp_path / "two")], plugins=[tmp_path / "kit"])
    assert names(catalog) == ["Plan", "kit:Plan", "general-purpose", "Explore"]
    assert catalog.shadowed == (
        Shadowed(name="Plan", source="team", file=second, by="mine"),
        Shadowed(name="Plan", source="built-in", file=None, by="mine"),
    )


def test_linked_folders_are_followed_once(tmp_path):
    write_agent(tmp_path / "elsewhere/a.md")
    (tmp_path / "root").mkdir()
    for link in ("one", "two"):
        (tmp_path / "root" / link).symlink_to(tmp_path / "elsewhere")
    catalog = Catalog([tmp_path / "root"], builtins=False)
    assert (names(catalog), catalog.shadowed, catalog.problems) == (["a"], (), ())


def test_a_single_path_is_not_a_list_of_roots():
    with pytest.raises(TypeError, match="in a list"):
        Catalog("agents")


@pytest.mark.guarantee("catalog.lookup")
def test_lookup(tmp_path):
    file = write_agent(tmp_path / "a.md", "name: Tide\ndescription: Tides.\nisolation: Worktree")
    catalog = Catalog([tmp_path])
    agent = catalog.find("Tide")
    assert (agent.file, agent.dir, agent.source, agent.isolation) == (
        file,
        tmp_path,
        str(tmp_path),
        "worktree",
    )
    assert (agent.builtin, agent.one_shot, agent.memory) == (False, False, True)
    assert catalog.find("tide") is None
    with pytest.raises(AttributeError):
        agent.tools = None


@pytest.mark.guarantee("catalog.roots")
def test_default_roots(tmp_path, monkeypatch):
    write_agent(tmp_path / ".retinue/agents/d.md")
    write_agent(tmp_path / ".claude/agents/c.md")
    write_agent(Path.home() / ".retinue/agents/b.md")
    write_agent(Path.home() / ".claude/agents/a.md")
    found = [(agent.name, agent.source) for agent in Catalog.default(tmp_path).agents[:-3]]
    assert found == [("d", "project"), ("c", "project"), ("b", "user"), ("a", "user")]
    assert Catalog.default(Path.home()).shadowed == ()

    write_agent(tmp_path / "config/agents/e.md")
    monkeypatch.setenv("CLAUDE_CONFIG_DIR", str(tmp_path / "config"))
    assert names(Catalog.default(tmp_path))[:-3] == ["d", "c", "b", "e"]


@pytest.mark.guarantee("catalog.roots")
def test_a_manifest_gives_name_and_paths(tmp_path):
    plugin = write_plugin(
        tmp_path / "p", name="kit", agents=["./solo.md", "crew/", "../out.md", "gone", "\0"]
    )
    for path in ("p/solo.md", "p/crew/mate.md", "p/agents/unlisted.md", "out.md"):
        write_agent(tmp_path / path)
    catalog = Catalog(plugins=[plugin], builtins=False)
    assert names(catalog) == ["kit:solo", "kit:mate"]
    assert catalog.agents[0].source == "plugin:kit"
    assert ["leaves" in problem.reason for problem in catalog.problems] == [True, False, False]


@pytest.mark.parametrize("manifest", ["{", "[]", '{"agents": 3}', '{"x":' + "[" * 100_000], ids=range(4))
def test_a_bad_plugin_is_a_problem(tmp_path, manifest):
    (write_plugin(tmp_path) / ".claude-plugin/plugin.json").write_text(manifest)
    catalog = Catalog(plugins=[tmp_path, tmp_path / "absent"])
    assert [problem.file.name for problem in catalog.problems] == ["plugin.json", "absent"]


@pytest.mark.guarantee("catalog.skills")
@pytest.mark.parametrize("description", ["Does a job.", "Use when: always"])
@pytest.mark.parametrize("style", ["{}, {}", "[{}, {}]", "\n    - {}\n    - {}"])
@pytest.mark.parametrize("indent", ["  ", "\t"])
def test_skill_names(tmp_path, description, style, indent):
    lines = f"briefing:\n{indent}skills: {style.format('b', 'c')}\nskills: {style.format('a', 'b')}"
    assert agent_of(tmp_path, f"description: {description}\n{lines}").skills == ("a", "b", "c")


@pytest.mark.guarantee("catalog.skills")
def test_skills_are_read_at_spawn(tmp_path):
    write_agent(tmp_path / "agents/a.md", "description: A.\nskills: knots, maps, kit:knots")
    write_agent(tmp_path / "kit/agents/b.md", "description: B.\nskills: knots")
    catalog = Catalog([tmp_path / "agents"], plugins=[tmp_path / "kit"])
    with pytest.raises(CatalogError, match="'knots', which was not found"):
        catalog.load_skills(catalog.find("a"))

    write_agent(tmp_path / "skills/knots/SKILL.md", body="Bowline.")
    write_agent(tmp_path / "kit/skills/knots/SKILL.md", body="Hitch.")
    maps = write_agent(tmp_path / "kit/skills/maps/skill.md")
    maps.write_text("North is up.\n")
    assert [skill.text for skill in catalog.load_skills(catalog.find("a"))] == [
        "Bowline.",
        "North is up.",
        "Hitch.",
    ]
    assert [skill.text for skill in catalog.load_skills(catalog.find("kit:b"))] == ["Hitch."]

    maps.write_bytes(b"\xff")
    with pytest.raises(CatalogError, match=r"skill\.md: not UTF-8"):
        catalog.load_skills(catalog.find("a"))


@pytest.mark.guarantee("catalog.skills")
@pytest.mark.parametrize("name", ["../private", "..", ".", "{root}/private", "knots/../../private"])
def test_a_skill_name_is_no_path(tmp_path, name):
    for folder in ("private", ".", "skills", "skills/knots"):
        write_agent(tmp_path / folder / "SKILL.md")
    write_agent(tmp_path / "agents/a.md", f"description: A.\nskills: {name.format(root=tmp_path)}")
    catalog = Catalog([tmp_path / "agents"])
    with pytest.raises(CatalogError, match="not found"):
        catalog.load_skills(catalog.find("a"))


@pytest.mark.guarantee("catalog.builtins")
def test_builtins():
    general, *readers = Catalog().agents
    assert [general.name, *(agent.name for agent in readers)] == [DEFAULT_AGENT, "Explore", "Plan"]
    assert (general.tools, general.disallowed, general.one_shot, general.memory) == (None, (), False, True)
    for agent in readers:
        assert (agent.builtin, agent.one_shot, agent.memory, agent.file, agent.dir) == (
            True,
            True,
            False,
            None,
            None,
        )
        tools = [
            "grep",
            "agent",
            "task",
            "send_message",
            "write_file",
            "edit_file",
            "multi_edit",
            "exit_plan_mode",
        ]
        assert list(filter(agent.allows, tools)) == ["grep"]


def test_notes_in_any_letter_case_are_read_once(tmp_path):
    assert read_notes(tmp_path).text == ""
    (tmp_path / "claude.md").write_bytes(b"\xef\xbb\xbfUse tabs.\r\nBe brief.\r\n")
    assert read_notes(tmp_path).text == "Use tabs.\nBe brief."
    (tmp_path / "AGENTS.md").write_text("Use tabs.\nBe brief.")
    assert read_notes(tmp_path).text == "Use tabs.\nBe brief."
    (tmp_path / "AGENTS.md").write_text("Run the tests.")
    assert read_notes(tmp_path).text == "Run the tests.\n\nUse tabs.\nBe brief."
    (tmp_path / "AGENTS.md").write_bytes(b"\xff")
    [problem] = read_notes(tmp_path).problems
    assert "AGENTS.md: not UTF-8" in problem


@pytest.mark.guarantee("catalog.model")
@pytest.mark.parametrize(
    ("declared", "options", "on_anthropic", "elsewhere"),
    [
        ("", {}, None, None),
        ("Inherit", {}, None, None),
        ("Sonnet", {}, "anthropic:sonnet", None),
        ("opus[1m]", {}, "anthropic:opus", None),
        ("claude-opus-4-1", {}, "anthropic:claude-opus-4-1", None),
        ("gpt-5", {}, None, None),
        ("openai:gpt-5", {}, None, None),
        ("HAIKU", {"agent_models": {"Haiku": "ollama:q:4b"}}, "ollama:q:4b", "ollama:q:4b"),
        ("haiku", {"agent_models": {"haiku": "claude-x"}}, "anthropic:claude-x", None),
        ("opus", {"agent_models": {"opus": "openai-chat:o"}}, "openai-chat:o", "openai-chat:o"),
        ("opus", {"agent_models": {"opus": "inherit"}}, None, None),
    ],
)
def test_which_model_a_file_gets(tmp_path, declared, options, on_anthropic, elsewhere):
    catalog = catalog_of(tmp_path, f"description: A.\nmodel: {declared}")
    for anthropic, model in ((True, on_anthropic), (False, elsewhere)):
        choice = catalog.report(anthropic=anthropic, **options)["agents"][0]["model"]
        assert (choice["declared"], choice.get("model")) == (declared or None, model)
        assert choice.get("inherit", False) == bool(choice.get("reason")) == (model is None)


@pytest.mark.guarantee("catalog.report")
def test_report(tmp_path):
    file = write_agent(
        tmp_path / "Plan.md", "description: A.\ntools: Read, X\nmodel: opus\ncolor: red\nskills: s"
    )
    bad = write_agent(tmp_path / "bad.md", "name: bad")
    report = Catalog([("mine", tmp_path)]).report(anthropic=True)
    assert json.loads(json.dumps(report)) == report
    assert report["agents"][0] == {
        "name": "Plan",
        "description": "A.",
        "source": "mine",
        "file": str(file),
        "tools": ["read_file"],
        "disallowed": [],
        "model": {"declared": "opus", "model": "anthropic:opus"},
        "skills": ["s"],
        "isolation": None,
        "unknown_tools": ["X"],
        "ignored_keys": ["color"],
    }
    assert report["agents"][1]["tools"] == "*"
    assert report["agents"][1]["model"] == {
        "declared": None,
        "inherit": True,
        "reason": "no model is declared",
    }
    assert report["shadowed"] == [{"name": "Plan", "source": "built-in", "file": None, "by": "mine"}]
    assert [(problem["file"], problem["reason"][:14]) for problem in report["problems"]] == [
        (str(bad), "no description")
    ]
