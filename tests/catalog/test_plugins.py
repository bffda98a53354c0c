import json

import pytest

from retinue.catalog import Catalog

from support.agent_files import write_agent
from support.tool_calls import put

pytestmark = pytest.mark.guarantee("catalog.roots")


def loaded(*plugins):
    catalog = Catalog(plugins=plugins, builtins=False)
    return [agent.name for agent in catalog.agents], [problem.reason for problem in catalog.problems]


def write_marketplace(folder, *plugins, **more):
    text = json.dumps({"plugins": plugins, **more}, indent=1).replace("\n", "\r\n")
    put(folder, {".claude-plugin/marketplace.json": f"\ufeff{text}"})


def test_a_marketplace_loads_its_own_plugins_and_names_the_others(tmp_path):
    for file in ("plugins/one/agents/a.md", "plugins/two/b.md", "plugins/two/c.md", "skills/knots/SKILL.md"):
        write_agent(tmp_path / file)
    write_agent(tmp_path / "skills/unlisted/SKILL.md")
    write_marketplace(
        tmp_path,
        {"name": "first", "source": "./plugins/one"},
        {"name": "second", "source": "two", "agents": ["./c.md"]},
        {"name": "remote", "source": {"source": "github", "repo": "a/b"}},
        {"name": "above", "source": "../.."},
        metadata={"pluginRoot": "./plugins"},
    )
    names, problems = loaded(tmp_path)
    assert names == ["first:a", "second:c"]
    assert "'remote' is not in this folder" in problems[0] and "leaves" in problems[1] and len(problems) == 2

    write_marketplace(tmp_path, {"name": "rope", "source": "./", "skills": ["./skills/knots"]})
    assert [skill.name for skill in Catalog(plugins=[tmp_path]).list_skills()] == ["rope:knots"]


def test_a_plugin_that_lists_itself_loads_once(tmp_path):
    write_agent(tmp_path / "agents/a.md", body="Run ${CLAUDE_PLUGIN_ROOT}/check.")
    put(tmp_path, {".claude-plugin/plugin.json": '{"name": "kit"}'})
    write_marketplace(tmp_path, {"name": "other", "source": "./"})
    assert loaded(tmp_path) == (["kit:a"], [])
    assert Catalog(plugins=[tmp_path]).find("kit:a").body == f"Run {tmp_path}/check."


def test_loose_files_load(tmp_path):
    write_agent(tmp_path / "kit/a.md")
    put(tmp_path, {"kit/README.md": "# Kit"})
    assert loaded(tmp_path / "kit") == (["kit:a"], [])


@pytest.mark.parametrize(
    ("files", "reason"),
    [
        ({"deep/down/a.md": ""}, "holds no agents/"),
        ({".claude-plugin/marketplace.json": "{"}, "unreadable"),
        ({".claude-plugin/marketplace.json": '{"plugins": []}'}, "lists no plugin"),
    ],
)
def test_what_does_not_load_says_why(tmp_path, files, reason):
    put(tmp_path, files)
    names, [problem] = loaded(tmp_path)
    assert not names and reason in problem


def test_a_name_with_folders_and_files(tmp_path):
    write_agent(tmp_path / "crew/a.md")
    single = write_agent(tmp_path / "b.md")
    names, [problem] = loaded(("kit", [tmp_path / "crew", single, tmp_path / "gone"]), ("solo", str(single)))
    assert names == ["kit:a", "kit:b", "solo:b"] and "no such" in problem


def test_from_a_subfolder_the_nearest_agent_of_the_repository_wins(tmp_path):
    for file in ("out", "repo/a", "repo/b", "repo/app/b"):
        path = tmp_path / file
        write_agent(path.parent / f".claude/agents/{path.name}.md", f"description: {file}")
    root = tmp_path / "repo/app/src"
    assert Catalog.default(root).agents[:-3] == ()
    (tmp_path / "repo/.git").mkdir()
    assert [agent.description for agent in Catalog.default(root).agents[:-3]] == ["repo/app/b", "repo/a"]
