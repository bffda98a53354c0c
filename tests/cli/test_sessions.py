"""Stores, `--continue`, `resume` with no prompt, and `retinue sessions`."""

import json
import os
import signal
import time
from pathlib import Path

import pytest

from retinue import Session

from support.command import call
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
    row = listed(retinue, *store)["ticket-12"]
    assert (row["state"], row["prompt"], row["spent"]["input-tokens"]) == ("done", "One", 30)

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
    assert retinue("show", "s", *store)[1].count("suspended") == 3  # two agents, and the note

    assert retinue("resume", "s", *store)[:2] == (0, "Heard.\n")
    assert Path("log").read_text() == "once\n"
    first, interrupted, again = (seen for seen in server.requests if seen.prompt == "Write.")
    assert first.messages != interrupted.messages == again.messages
    row = listed(retinue, *store)["s"]
    assert (row["state"], row["spent"]["input-tokens"]) == ("done", 10 * (server.count - 1))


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


def test_a_failed_run_is_tried_again_and_a_spent_budget_starts_anew(retinue, server):
    server.handler = in_turn(Failure(401), Answer("", [call("list_files")]), "Done.")
    assert retinue("run", "Go", "--max-total-tokens", 15)[0] == 1
    assert [row["state"] for row in listed(retinue).values()] == ["failed"]

    code, _, err = retinue("run", "--continue")
    assert code == 1 and "budget-exhausted" in err
    assert retinue("run", "Finish", "--continue")[:2] == (0, "Done.\n")


def test_pruning_spares_what_is_recent_or_unfinished(retinue, server, store):
    assert retinue("sessions", *store)[1:] == ("", "There are no sessions.\n")
    retinue("run", "Go", *store, "--session", "ended")
    server.handler = interrupt
    retinue("run", "Go", *store, "--session", "halfway")

    _, table, err = retinue("sessions", *store, "--limit", 1)
    assert table.splitlines()[1].split()[:2] == ["halfway", "suspended"] and "1 older" in err
    assert retinue("sessions", *store, "--prune", 1)[1] == ""
    _, out, err = retinue("sessions", *store, "--prune", 0)
    assert out == "ended\n" and "Kept halfway" in err
    assert list(listed(retinue, *store)) == ["halfway"]
    assert retinue("sessions", *store, "--prune", 0, "--unfinished")[1] == "halfway\n"
    assert not listed(retinue, *store)


def test_pruning_spares_a_session_in_use_and_a_file_that_is_no_transcript(retinue, server, tmp_path):
    for id in ("held", "old"):
        retinue("run", "Go", "--store", "state", "--session", id)
    (tmp_path / "state/data.jsonl").write_text('{"rows": 3}\n')
    with Session("state/held.jsonl"):
        for file in (tmp_path / "state").rglob("*"):
            os.utime(file, (time.time() - 3 * 86_400,) * 2)
        states = {id: row["state"] for id, row in listed(retinue, "--store", "state").items()}
        out = retinue("sessions", "--store", "state", "--prune", 2)[1]

    assert (states["held"], states["old"], out) == ("open", "done", "old\n")
    assert {file.name for file in (tmp_path / "state").glob("*.jsonl")} == {"held.jsonl", "data.jsonl"}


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
