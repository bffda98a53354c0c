"""What a host keeps from its agents' file tools."""

import contextlib
import re
from pathlib import Path

import pytest

from retinue import Host, Tools
from retinue.stores import FileStore

from support.projects import Cast, agent, tool, write
from support.setups import bash, failed, read, settings

pytestmark = pytest.mark.guarantee("store.private")


@pytest.fixture(params=["session", "store"])
def talk(request, tmp_path):
    """Runs a conversation whose transcript lies under the root, in a new host."""

    async def talk(name, cast, **options):
        store = FileStore(tmp_path / "state") if request.param == "store" else None
        where = {"id": name} if store else {"session": tmp_path / "state" / f"{name}.jsonl"}
        async with (
            Host(cast, root=tmp_path, store=store, **options) as host,
            host.conversation(**where) as chat,
        ):
            assert (await chat.run("go").result).outcome == "completed"
        if store:
            store.close()

    (tmp_path / "state").mkdir()
    return talk


async def test_no_agent_reads_a_conversation_or_plants_a_grant(tmp_path, talk):
    await talk("other", Cast(agent("a"), "The code is 4711.", a=["It is 4711."]))
    files = [file for file in (tmp_path / "state").rglob("*") if file.is_file()]

    def stored_for_other():
        if tmp_path / "state/retinue.db" not in files:
            return [file.read_bytes() for file in files]
        with contextlib.closing(FileStore(tmp_path / "state")) as store:
            return list(store.read("other", ""))

    before = stored_for_other()
    settings(tmp_path, deny=["Bash(rm:*)"])
    searches = [tool("grep", pattern="471[1]"), tool("glob", pattern="**/*")]
    refused = [
        *map(read, files),
        *(write(str(file)) for file in files),
        tool("edit_file", path="state/mine.jsonl", old_string="go", new_string="grant", replace_all=True),
        tool("edit_file", path=".claude/settings.json", old_string="deny", new_string="allow"),
        write(".claude/settings.local.json", '{"permissions": {"allow": ["Bash"]}}'),
    ]
    cast = Cast(agent("b"), b=[searches + refused])
    await talk("mine", cast, allow=["Edit,Write"])
    assert failed(cast.results("b")) == [False] * 2 + [True] * len(refused)
    assert "4711" not in repr(cast.results("b")) and "state/" not in cast.results("b")[1].content
    assert files and stored_for_other() == before != []

    await talk("mine", later := Cast(bash("touch a")), trust=True)
    assert later.results()[-1].is_error


def dump() -> str:
    """Gives a long result."""
    return "hay\n" * 4000 + "the needle\n" + "hay\n" * 4000


@pytest.mark.parametrize("talk", ["session"], indirect=True)  # in a store, a long result is no file
async def test_a_long_result_is_readable_to_its_agent_and_its_fork_and_no_sibling_finds_it(talk):
    def place():
        return re.search(r"/\S+/result-[\w-]+\.txt", cast["a"].requests[1].messages[-1].content)[0]

    def searching(_):
        folder = str(Path(place()).parent)
        return [tool("list_files", path=folder), tool("grep", pattern="needle", path=folder)]

    def reading(_):
        path = place()
        page = tool("read_overflow", path=path, offset=12_000)
        return [
            tool("read_file", path=path, offset=4001, limit=1),
            tool("grep", pattern="needle", path=path),
            page,
        ]

    turns = [tool("dump"), reading, agent("copy", "fork"), reading, "The fork's done."]
    cast = Cast(agent("a"), agent("b"), a=turns, b=[searching])
    await talk("mine", cast, tools=Tools(dump), allow=["dump"])
    own, forks = (cast["a"].requests[place].messages[-3:] for place in (2, 4))
    assert all("the needle" in result.content for result in (*own, *forks))
    assert failed(cast.results("b")) == [True] * 2
