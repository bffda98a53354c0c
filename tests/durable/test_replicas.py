"""Two processes serve 200 conversations on one PostgreSQL, and one of the three fails."""

import collections
import contextlib
import json
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from retinue.stores import PostgresStore

from support.mixed_run import Witness
from support.replica import CONVERSATIONS, STEPS

pytestmark = [pytest.mark.postgres, pytest.mark.timeout(180)]


def until(condition):
    while not condition():
        time.sleep(0.01)


class Replica(Witness):
    def __init__(self, name, dsn, folder):
        super().__init__(folder / name)
        command = [sys.executable, "-m", "support.replica", name, dsn, folder]
        self.process = subprocess.Popen(command, cwd=Path(__file__).parents[1], stdin=subprocess.PIPE)

    def go_on(self):
        self.process.stdin.write(b"\n")
        self.process.stdin.flush()

    def wait_for(self, kind, count):
        until(lambda: self.process.poll() is not None or len(self.take(kind)) >= count)
        assert self.process.poll() is None


@pytest.fixture
def replicas(dsn, tmp_path):
    both = [Replica(name, dsn, tmp_path) for name in "ab"]
    yield both
    for replica in both:
        with replica.process as process:
            process.kill()


@pytest.fixture
def store(dsn):
    with contextlib.closing(PostgresStore(dsn)) as store:
        yield store


def unfinished(store):
    return store.conversations(states=["working", "waiting", "suspended", "blocked"])


def everything_in(store):
    ids = [each.id for each in store.conversations(limit=2 * CONVERSATIONS)]
    return {(id, log): list(store.read(id, log)) for id in ids for log in store.logs(id)}


def check_answers(store, replicas):
    """Gives how many calls were of unknown outcome."""
    stored, unknown = everything_in(store), 0
    effects = collections.Counter(what for replica in replicas for what in replica.take("effect"))
    assert unfinished(store) == []
    for id in [f"{name}-{number}" for name in "ab" for number in range(CONVERSATIONS)]:
        root, child = ([json.loads(line) for line in stored[id, log]] for log in ("", "worker-1"))
        for records in (root, child):
            assert [record["id"] for record in records] == list(range(1, len(records) + 1))
            assert [r["payload"]["outcome"] for r in records if r["type"] == "run-ended"] == ["completed"]
        said = [r["payload"]["message"].get("content", "") for r in root if r["type"] == "message"]
        assert [text.partition("\n")[0] for text in said] == [id, "", f"ANSWER[{id}]", f"ANSWER[{id}]"]
        messages = [r["payload"]["message"] for r in child if r["type"] == "message"]
        results = [message["content"] for message in messages if message["role"] == "tool"]
        assert len(results) == STEPS
        for step, result in enumerate(results):
            assert result == "Done." or "outcome is unknown" in result
            assert effects[f"{id}/{step}"] in ((1,) if result == "Done." else (0, 1))
            unknown += result != "Done."
    return unknown


def take_over(failing, other, how):
    """The signal comes while some conversations of `failing` are in mid-request, and others in a tool."""
    for replica in (failing, other):
        replica.wait_for("waiting", CONVERSATIONS)
    other.go_on()
    other.wait_for("ended", CONVERSATIONS)
    effects = len(failing.take("effect"))
    failing.go_on()
    failing.wait_for("effect", effects + 30)
    failing.process.send_signal(how)
    failed_at = time.time()
    other.wait_for("adopted", 1)
    return failed_at


def report(capsys, other, failed_at, unknown):
    times = [float(at) - failed_at for at in other.take("adopted")]
    with capsys.disabled():
        print(f"\n{len(times)} taken over within {max(times):.1f} s; {unknown} calls of unknown outcome")


@pytest.mark.guarantee("store.one-writer")
def test_a_replica_that_is_killed_is_taken_over(replicas, store, capsys):
    failed_at = take_over(*replicas, signal.SIGKILL)
    until(lambda: not unfinished(store))
    report(capsys, replicas[1], failed_at, check_answers(store, replicas))


@pytest.mark.guarantee("store.one-writer")
def test_a_replica_that_is_frozen_is_taken_over_and_does_nothing_when_it_wakes(replicas, store, capsys):
    frozen, other = replicas
    failed_at = take_over(frozen, other, signal.SIGSTOP)
    until(lambda: not unfinished(store))
    stored, done = everything_in(store), len(frozen.take("effect") + frozen.take("request"))
    frozen.process.send_signal(signal.SIGCONT)
    frozen.wait_for("ended", CONVERSATIONS)
    assert set(frozen.take("ended")) - {"completed"} == {"suspended"}
    assert everything_in(store) == stored
    # The signal may fall between the last look at the claim and the start of one call.
    assert len(frozen.take("effect") + frozen.take("request")) <= done + 1
    report(capsys, other, failed_at, check_answers(store, replicas))


@pytest.mark.guarantee("store.outage")
def test_a_restart_of_the_database_in_mid_run_loses_nothing(replicas, store, postgres):
    for replica in replicas:
        replica.wait_for("waiting", CONVERSATIONS)
    effects = len(replicas[0].take("effect"))
    for replica in replicas:
        replica.go_on()
    replicas[0].wait_for("effect", effects + 30)
    postgres.stop()
    assert len(replicas[0].take("ended")) < CONVERSATIONS
    postgres.start()
    until(lambda: not unfinished(store))
    assert check_answers(store, replicas) == 0
    assert sum(len(replica.take("request")) for replica in replicas) == 2 * CONVERSATIONS * (STEPS + 3)
