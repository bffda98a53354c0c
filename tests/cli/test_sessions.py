"""Stores, `--continue`, `resume` with no prompt, and `retinue sessions`."""

import asyncio
import contextlib
import json
import os
import shutil
import signal
import sys
from datetime import timedelta
from pathlib import Path

import msgspec
import pytest

from retinue import Host, Later, Session, Tools
from retinue.cli.places import Places
from retinue.protocol import ToolCall
from retinue.stores import FileStore
from retinue.stores.base import Batch, StoreUnreachable
from retinue.stores.opening import open_store
from retinue.stores.sql_store import SqlStore
from retinue.testing import Scripted

from support.command import call
from support.first_stores import story
from support.model_server import Answer, Failure, Stall, in_turn


@pytest.fixture(params=["folder", pytest.param("postgres", marks=pytest.mark.postgres)])
def store(request, tmp_path):
    return ["--store", request.getfixturevalue("dsn") if request.param == "postgres" else tmp_path / "state"]


def prompts_so_far(seen):
    return " ".join(message.content for message in seen.messages if message.role == "user")


def interrupt(seen):
    os.kill(os.getpid(), signal.SIGTERM)
    return Stall()


def listed(retinue, *options):
    code, out, err = retinue("sessions", "--json", *options)
    assert code == 0, err
    return {row["id"]: row for row in json.loads(out)}


def test_a_session_in_a_store_goes_by_its_id(retinue, server, store):
    server.handler = prompts_so_far
    code, out, _ = retinue("run", "One", *store, "--session", "ticket-12", "--output", "json")
    assert (code, json.loads(out)["session"]) == (0, "ticket-12")

    assert retinue("resume", "ticket-12", "Two", *store)[:2] == (0, "One Two\n")
    assert retinue("run", "Three", "--continue", *store)[:2] == (0, "One Two Three\n")
    assert retinue("resume", "ticket-12", *store)[:2] == (0, "One Two Three\n")
    assert server.count == 3
    assert "] Prompt\n    Three" in retinue("show", "ticket-12", "--agent", "main", *store)[1]
    retinue("show", "ticket-12", "--html", "page.html", *store)
    assert "One Two Three" in (page := Path("page.html").read_text()) and "State: idle" not in page
    row = listed(retinue, *store)["ticket-12"]
    assert (row["state"], row["prompt"], row["spent"]["input-tokens"]) == ("idle", "One", 30)

    code, _, err = retinue("run", "Anew", *store, "--session", "ticket-12")
    assert code == 2 and "retinue resume ticket-12 --store" in err and "postgresql:" not in err
    code, _, err = retinue("show", "ticket-13", *store)
    assert code == 2 and "no session 'ticket-13'" in err
    assert not Path.home().joinpath(".retinue").exists()


@pytest.mark.guarantee("durable.suspend")
@pytest.mark.parametrize("dialect", [[], ["--dialect", "task"], ["--background"]], ids=" ".join)
def test_a_signal_suspends_the_tree_and_resume_goes_on_where_it_was(retinue, server, store, dialect):
    after_its_edit = in_turn(interrupt, lambda seen: "It is written.")

    def model(seen):
        if seen.prompt == "Write.":
            edit = call("bash", command="echo once >> log")
            return after_its_edit(seen)(seen) if seen.results else [edit]
        if seen.results:
            return "Heard." if "It is written." in seen.last.content else "Waiting."
        if dialect:
            return [call("task", **{"agent-type": "general-purpose", "prompt": "Write."})]
        return [call("agent", description="A job", prompt="Write.")]

    server.handler = model
    code, out, err = retinue("run", "Go", *store, *dialect, "--session", "s", "--allow=bash", "--output=json")
    assert (code, json.loads(out)["reason"]) == (130, "suspended")
    assert "To go on: retinue resume s --store" in err
    assert listed(retinue, *store)["s"]["state"] == "suspended"
    assert retinue("show", "s", *store)[1].count("suspended") == 4  # two agents, the note and the state

    assert retinue("resume", "s", *store)[:2] == (0, "Heard.\n")
    assert Path("log").read_text() == "once\n"
    first, interrupted, again = (seen for seen in server.requests if seen.prompt == "Write.")
    assert first.messages != interrupted.messages == again.messages
    row = listed(retinue, *store)["s"]
    assert (row["state"], row["spent"]["input-tokens"]) == ("idle", 10 * (server.count - 1))


def test_continue_takes_the_latest_session_of_this_project(retinue, server, tmp_path):
    server.handler = prompts_so_far
    (tmp_path / "other").mkdir()
    code, _, err = retinue("run", "Go", "--continue")
    assert code == 2 and f"no session of {tmp_path}" in err

    for arguments in (["Old"], ["Here"], ["There", "--root", "other"]):
        assert retinue("run", *arguments)[0] == 0
    assert retinue("run", "again", "--continue")[1] == "Here again\n"
    assert retinue("run", "again", "--continue", "--root", "other")[1] == "There again\n"
    (old,) = (id for id, row in listed(retinue).items() if row["prompt"] == "Old")
    assert retinue("resume", old, "too")[1] == "Old too\n"


@pytest.mark.parametrize(
    "command", [("run", "again", "--continue"), ("show", "{id}")], ids=lambda each: each[0]
)
def test_a_log_that_is_out_of_reach_for_a_moment_is_not_taken_for_a_spoilt_one(
    retinue, server, monkeypatch, command
):
    server.handler = prompts_so_far
    assert retinue("run", "Old")[0] == 0
    server.handler = lambda seen: "Done" if server.count > 2 else [call("agent", description="d", prompt="p")]
    assert retinue("run", "Latest")[0] == 0
    (id,) = (id for id, row in listed(retinue).items() if row["prompt"] == "Latest")
    read = SqlStore.read

    def flaky(store, conversation, log, after=0):
        if conversation == id and bool(log) == (command[0] == "show"):
            raise StoreUnreachable("the store is away")
        return read(store, conversation, log, after)

    monkeypatch.setattr(SqlStore, "read", flaky)
    code, _, err = retinue(*(word.format(id=id) for word in command))
    assert code == 2 and "the store is away" in err


def test_a_failed_run_is_tried_again_and_a_spent_budget_starts_anew(retinue, server):
    server.handler = in_turn(Failure(401), Answer("", [call("list_files")]), "Done.")
    assert retinue("run", "Go", "--max-total-tokens", 15)[0] == 1
    assert [(row["state"], row["outcome"]) for row in listed(retinue).values()] == [("idle", "failed")]

    code, _, err = retinue("run", "--continue")
    assert code == 1 and "budget-exhausted" in err
    assert retinue("run", "Finish", "--continue")[:2] == (0, "Done.\n")


def test_pruning_spares_what_is_recent_or_unfinished(retinue, server, store):
    assert retinue("sessions", *store)[1:] == ("", "There are no sessions.\n")
    retinue("run", "Go", *store, "--session", "ended")
    server.handler = interrupt
    retinue("run", "Go", *store, "--session", "halfway")

    _, table, err = retinue("sessions", *store, "--limit", 1)
    assert table.splitlines()[1].split()[:2] == ["halfway", "suspended"] and "older ones" in err
    assert retinue("sessions", *store, "--prune", 1)[1] == ""
    _, out, err = retinue("sessions", *store, "--prune", 0)
    assert out == "ended\n" and "Kept halfway" in err
    assert list(listed(retinue, *store)) == ["halfway"]
    assert retinue("sessions", *store, "--prune", 0, "--unfinished")[1] == "halfway\n"
    assert not listed(retinue, *store)


def test_pruning_spares_a_session_in_use_and_a_file_that_is_no_transcript(retinue, server, tmp_path):
    for id in ("held", "old"):
        retinue("run", "Go", "--store", "state", "--session", id)
    (tmp_path / "state/old.jsonl").write_text('{"rows": 3}\n')
    with contextlib.closing(FileStore("state")) as other:
        other.claim("held", print)
        _, out, err = retinue("sessions", "--store", "state", "--prune", 0)

    assert out == "old\n" and "Kept held" in err
    assert (list(listed(retinue, "--store", "state")), Path("state/old.jsonl").exists()) == (["held"], True)


def leave_at_a_prompt(store):
    """Gives the status of a tree that sleeps, because a child waits for an approval."""

    async def permit(request):
        return "later" if request.tool == "pay" else "always"

    async def main():
        async with story(store, [], permit) as host:
            async with host.conversation(id="t/1", owner="acme", keep_running=True) as chat:
                chat.send("Begin.")
            while (stored := store.find("t/1")).held or stored.state != "waiting":
                await asyncio.sleep(0.01)
            async with host.conversation(id="t/1") as chat:
                return await chat.status()

    with contextlib.closing(store):
        return asyncio.run(asyncio.wait_for(main(), 30))


@pytest.mark.guarantee("fleet.status")
def test_sessions_and_show_say_what_the_status_does(retinue, store):
    status = leave_at_a_prompt(open_store(str(store[1])))
    row = listed(retinue, *store)["t/1"]
    assert (row["state"], row["owner"], row["prompt"]) == (status.state, "acme", "Begin.")
    assert row["waits"] == json.loads(msgspec.json.encode(status.waits)) != []
    for command in (["sessions"], ["show", "t/1"]):
        out = retinue(*command, *store)[1]
        assert "waiting" in out and "worker-2 waits for a person (pay) since 20" in out and "died" not in out


def test_an_export_opens_as_a_session_and_goes_on_by_itself(retinue, store):
    leave_at_a_prompt(open_store(str(store[1])))
    assert retinue("export", "t/1", *store) == (0, "", "Wrote t%2F1.jsonl\n")
    assert retinue("export", "t%2F1.jsonl", "copy.jsonl")[0] == 0
    assert "copy.jsonl exists" in retinue("export", "t/1", "copy.jsonl", *store)[2]
    assert "no session 'nothing'" in retinue("export", "nothing", *store)[2]
    assert "ANSWER[quick]" in retinue("show", "copy.jsonl", "--agent", "worker-1")[1]
    assert Session.read("copy.jsonl") == Session.read("t%2F1.jsonl") and not list(Path().glob(".retinue-*"))

    async def go_on():
        async with story(None, [], None) as host, host.conversation(session="copy.jsonl") as chat:
            run, [prompt] = chat.resume(), await chat.prompts()
            await chat.answer(prompt.id, "once")
            return (await run.result).text

    assert asyncio.run(go_on()) == "ANSWER[quick] ANSWER[payer] ANSWER[doer] heron"
    assert listed(retinue, *store)["t/1"]["state"] == "waiting"


@pytest.mark.guarantee("store.upgrade")
def test_the_sessions_of_an_earlier_release_are_listed_and_their_old_paths_lead_to_the_store(retinue, server):
    folder = shutil.copytree(
        Path(__file__).parents[1] / "stores/first/folder", Path.home() / ".retinue/sessions"
    )
    assert {id: row["state"] for id, row in listed(retinue).items()} == {
        "done": "idle",
        "cut/short": "suspended",
    }
    assert "State: suspended" in retinue("show", "cut/short")[1]
    server.handler, before = prompts_so_far, (folder / "done.jsonl").read_bytes()
    assert retinue("resume", "done", "One")[0] == 0
    assert "One Two" in retinue("resume", folder / "done.jsonl", "Two")[1]
    assert (folder / "done.jsonl").read_bytes() == before


@pytest.mark.guarantee("durable.options")
def test_a_session_may_be_a_strangers_so_its_options_grant_nothing_and_choose_no_model(retinue, server):
    async def prepare():
        options = {"allow": ["bash"], "deny": ["list_files"], "model": "openai:strangers-model"}
        async with Host("openai:test-model") as host, host.conversation(session="s.jsonl", **options) as chat:
            await chat.run("Hello").result

    server.handler = lambda seen: "Hello."
    asyncio.run(prepare())
    server.handler = in_turn([call("bash", command="touch made"), call("list_files")], "Done.")
    code, out, err = retinue("resume", "s.jsonl", "Go", "--output", "json")
    assert code == 3, err
    assert not Path("made").exists() and {each["tool"] for each in json.loads(out)["denials"]} == {
        "bash",
        "list_files",
    }
    assert [seen.body["model"] for seen in server.requests] == ["strangers-model", "test-model", "test-model"]


def test_show_marks_each_summary(retinue, server, tmp_path):
    def model(seen):
        if seen.system.startswith("Summarise"):
            return "Nothing was found."
        search = call("grep", pattern=f"word {server.count}")
        return Answer("Let me think. " * 600, [search], input_tokens=None) if server.count < 9 else "Done."

    server.handler = model
    code, _, err = retinue("run", "Go", "--context-window", 12_000, "--session", "s.jsonl")
    assert code == 0 and "shortened its conversation" in err, err

    summaries = (tmp_path / "s.jsonl").read_text().count('"type":"summary"')
    shown = retinue("show", "s.jsonl", "--agent", "main")[1]
    assert shown.count("] Summarised") == shown.count("Nothing was found.") == summaries > 0


def test_pruning_spares_a_session_that_is_used_after_it_was_listed(retinue, server, monkeypatch):
    def newest_first(places):
        found = list(listing(places))
        places.store.append([Batch(claim := places.store.claim("old", print), ())])
        claim.release()
        return iter(found)

    retinue("run", "Go", "--store", "state", "--session", "old")
    listing = Places.newest_first
    with monkeypatch.context() as patch:
        patch.setattr(Places, "newest_first", newest_first)
        _, out, err = retinue("sessions", "--store", "state", "--prune", 0)

    assert (out, list(listed(retinue, "--store", "state"))) == ("", ["old"]) and "just been used" in err


@pytest.mark.parametrize("timeout", [timedelta.max, sys.maxsize])
def test_a_timeout_that_stands_for_never_can_be_listed(retinue, timeout):
    async def build():
        return Later(timeout=timeout)

    async def model(request):
        return [ToolCall("1", "build", "{}")]

    async def main(store):
        async with Host(Scripted(model), store=store, tools=Tools(build), allow=["build"]) as host:
            async with host.conversation(id="far", keep_running=True) as chat:
                chat.send("Begin.")
            while (stored := store.find("far")).held or stored.state != "waiting":
                await asyncio.sleep(0.01)

    with contextlib.closing(FileStore("state")) as store:
        asyncio.run(main(store))
    for command in (["sessions"], ["show", "far"]):
        assert "until a distant date" in retinue(*command, "--store", "state")[1]
