"""Commands, and the tools `skill` and `todo_write`."""

import json
from pathlib import Path

import pytest

from retinue.catalog import Catalog, CatalogError
from retinue.catalog.skill_tool import skill_tool
from retinue.catalog.todo_tool import todo_write
from retinue.protocol import ToolCall
from retinue.tools import Tools

from support.agent_files import write_agent
from support.tool_calls import put

commands = pytest.mark.guarantee("catalog.commands")
skills = pytest.mark.guarantee("catalog.skills")


@commands
@pytest.mark.parametrize(
    ("text", "arguments", "expanded"),
    [
        ("Review $ARGUMENTS.", '12 "a b"', 'Review 12 "a b".'),
        ("$2 then $1, not $3", '12 "a b"', "a b then 12, not $3"),
        ("$1 then $0", "a b", "b then a"),
        ("$ARGUMENTS[1]", "a b", "b"),
        ("$1 $2", "$2 don't", "$2 don't"),
        ("$1 costs $1.50 or $10 in $HOME", "src\\a#b", "src\\a#b costs $1.50 or $10 in $HOME"),
        ("Review.", "12\nand 13", "Review.\n\nARGUMENTS: 12\nand 13"),
        ("Review $ARGUMENTS", "", "Review "),
        (r"\$0 \$1.50 \$ARGUMENTS \$HOME \\$1 $1", "a", r"$0 $1.50 $ARGUMENTS \$HOME \\a a"),
        (r"awk '{print \$1}'", "a", "awk '{print $1}'\n\nARGUMENTS: a"),
        ("\ufeff---\r\narguments: [pr, how]\r\nargument-hint: [a] [b]\r\n---\r\n$how $pr\r\n", "1 x", "x 1"),
    ],
)
def test_arguments(tmp_path, text, arguments, expanded):
    put(tmp_path, {".claude/commands/review-pr.md": text})
    assert Catalog.default(tmp_path).expand(f"/review-pr {arguments}") == expanded


@pytest.fixture
def catalog(tmp_path):
    files = [".claude/commands/a.md", ".claude/commands/web/b.md", "kit/commands/a.md", "kit/commands/c.md"]
    put(tmp_path, {name: name for name in (*files, "kit/commands/b.md", ".claude/skills/s/SKILL.md")})
    put(Path.home(), {".claude/commands/a.md": "mine", ".claude/commands/d.md": "mine"})
    write_agent(tmp_path / ".claude/skills/quiet/SKILL.md", "user-invocable: false")
    return Catalog.default(tmp_path, plugins=[tmp_path / "kit"])


@commands
def test_names(catalog):
    found = [catalog.expand(f"/{name}").split("\n")[0] for name in ("A", "kit:a", "c", "web:b", "d", "s")]
    assert found == [
        *(".claude/commands/a.md", "kit/commands/a.md", "kit/commands/c.md", ".claude/commands/web/b.md"),
        *("mine", ".claude/skills/s/SKILL.md"),
    ]
    with pytest.raises(CatalogError, match="/web:b or /kit:b"):
        catalog.expand("/b")


@commands
@pytest.mark.parametrize(
    "prompt", ["/a/b.py fails", "/tmp is full", "/", "// a", "see /a", "/nope 1", "/quiet"]
)
def test_any_other_prompt_stays(catalog, prompt):
    assert catalog.expand(prompt) == prompt


@commands
def test_expanding_runs_nothing_and_reads_nothing_else(tmp_path):
    body = f"Status: !`touch {tmp_path}/ran`\n```!\ntouch {tmp_path}/ran\n```\nSee @key"
    write_agent(tmp_path / ".claude/commands/a.md", "allowed-tools: Bash", body)
    put(tmp_path, {"key": "SECRET"})
    (tmp_path / ".claude/commands/b.md").symlink_to(tmp_path / "key")
    text = Catalog.default(tmp_path).expand("/a")
    assert f"[output of `touch {tmp_path}/ran`]" in text and "have not been run" in text
    assert "SECRET" not in text and "read that file" in text and not (tmp_path / "ran").exists()
    with pytest.raises(CatalogError, match="not Markdown"):
        Catalog.default(tmp_path).expand("/b")


async def call(function, **arguments):
    [result] = await Tools(function).execute_tool_calls(
        [ToolCall("1", function.__name__, json.dumps(arguments))]
    )
    return result


@pytest.fixture
def skill(tmp_path):
    write_agent(tmp_path / "kit/skills/knots/SKILL.md", "description: Ties rope.", "Tie a $ARGUMENTS.")
    write_agent(tmp_path / "kit/skills/deploy/SKILL.md", "disable-model-invocation: true")
    put(
        tmp_path / "kit/skills/knots", {"more/list.txt": "a" * 40_000 + "b", ".env": "SECRET", "no": "SECRET"}
    )
    put(tmp_path, {"key": "SECRET"})
    (tmp_path / "kit/skills/knots/link").symlink_to(tmp_path / "key")
    (tmp_path / "kit/skills/knots/loop").symlink_to("loop")
    return skill_tool(
        Catalog(plugins=[tmp_path / "kit"]).list_skills(), may_read=lambda path: path.name != "no"
    )


@skills
async def test_a_model_chooses_a_skill_and_reads_its_files(skill):
    [spec] = await Tools(skill).tools_for_llm()
    assert spec.description.endswith("\n- kit:knots: Ties rope.")
    assert (await call(skill, name="kit:knots", arguments="hitch")).content.startswith("Tie a hitch.")
    assert "offset=40000" in (await call(skill, name="kit:knots", file="more/list.txt")).content
    assert (await call(skill, name="kit:knots", file="more/list.txt", offset=40_000)).content == "b"
    refused = await call(skill, name="deploy")
    assert refused.is_error and "kit:knots" in refused.content


@skills
@pytest.mark.parametrize("file", ["../../../key", "link", "loop/../link", ".env", "no", "more", "gone", "\0"])
async def test_it_reads_no_other_file(skill, file):
    result = await call(skill, name="kit:knots", file=file)
    assert result.is_error and "SECRET" not in result.content


@skills
async def test_the_list_of_skills_is_bounded(tmp_path):
    for n in range(200):
        write_agent(tmp_path / f"skills/a-long-name-{n}/SKILL.md", f"description: For topic{n}x.")
    skill = skill_tool(Catalog([tmp_path / "agents"]).list_skills(), 1_000)
    assert len((await Tools(skill).tools_for_llm())[0].description) < 1_100
    assert "a-long-name-99:" in (await call(skill, name="topic99x")).content


async def test_todo_write_gives_back_what_is_open():
    todos = [{"content": "Read", "status": "completed"}, {"content": "Fix", "activeForm": "Fixing"}]
    assert (await call(todo_write, todos=todos)).content == "1 of 2 done.\n- pending: Fix"
    assert (await call(todo_write, todos=[{"content": "Fix", "status": "maybe"}])).is_error


@skills
@pytest.mark.parametrize(
    "header",
    [
        "disallowed-tools: Bash\ndisallowed-tools: Write",
        "description: 'Tis good\ndisallowed-tools: Bash, Write\nversion: the users'",
    ],
    ids=["written twice", "inside a stray quote"],
)
def test_a_skill_loses_none_of_its_denials(tmp_path, header):
    put(tmp_path, {".claude/skills/look/SKILL.md": f"---\n{header}\n---\nOnly look."})
    [skill] = Catalog.default(tmp_path).list_skills()
    assert skill.denies == ("bash", "write_file")
