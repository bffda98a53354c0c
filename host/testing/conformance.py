"""What every store must do, as tests that a user's own store can inherit."""

import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import wraps
from typing import Any

from retinue.stores.base import EVENTS, Batch, Claim, ClaimLost, InUse, Line, Store, TranscriptError

_ODD_IDS = (
    "a",
    "a/b",
    "a%2Fb",
    "../a",
    ".",
    "..",
    "a.jsonl",
    "a.jsonl.d/b",
    "a\0",
    "a\n",
    " a",
    "名前",
    "'; --",
)


def _line(log: str, number: int, text: str = "") -> Line:
    record = {"v": 1, "id": number, "ts": 0, "type": "note", "payload": f"{log}{text}"}
    return Line(log, number, json.dumps(record, separators=(",", ":"), ensure_ascii=False).encode())


def _lines(log: str, last: int, text: str = "") -> list[Line]:
    return [_line(log, number, text) for number in range(1, last + 1)]


def _data(lines: list[Line]) -> list[bytes]:
    return [line.data for line in lines]


def _claim(store: Store, conversation: str = "a") -> Claim:
    return store.claim(conversation, lambda: None)


def _expect(found: object, expected: object, what: str) -> None:
    if found != expected:
        raise AssertionError(f"{what}: expected {expected!r:.300}, and found {found!r:.300}")


def _append(store: Store, *batches: Batch) -> None:
    _expect(list(store.append(batches)), [None] * len(batches), "the failures of append")


def _in_use(attempt: Callable[[], object]) -> bool:
    try:
        attempt()
    except InUse:
        return True
    return False


def _on_a_new_store(test: Callable[[Any, Store], None]) -> Callable[[Any], None]:
    @wraps(test)
    def run(self: "StoreConformance") -> None:
        with closing(self.make_store()) as store:
            test(self, store)

    del run.__wrapped__  # or pytest would look for a fixture named `store`
    return run


class StoreConformance:
    """Subclass it under a name that starts with `Test`, and define `make_store`."""

    def make_store(self) -> Store:
        """An empty store. Each test makes one, and closes it."""
        raise NotImplementedError

    @_on_a_new_store
    def test_what_was_never_stored_reads_as_nothing(self, store: Store) -> None:
        _append(store, Batch(_claim(store), _lines("", 1)))
        for conversation, log in (("missing", ""), ("a", "missing"), ("a", EVENTS)):
            _expect(list(store.read(conversation, log)), [], "read")
            _expect(list(store.read_back(conversation, log)), [], "read_back")
            _expect(store.blob(conversation, "missing.txt"), None, "blob")
        _expect(store.logs("missing"), [], "logs")
        store.delete("missing")
        _expect([stored.id for stored in store.conversations()], ["a"], "conversations")

    @_on_a_new_store
    def test_each_log_keeps_its_own_lines(self, store: Store) -> None:
        logs = ["", EVENTS, "child-1", "child-1/child-2", "child-2", "events", "results"]
        claim = _claim(store)
        for number in (1, 2):
            _append(store, Batch(claim, [_line(log, number, "é\u2028\0") for log in logs]))
        _expect(sorted(store.logs("a")), logs, "logs")
        for log in logs:
            _expect(list(store.read("a", log)), _data(_lines(log, 2, "é\u2028\0")), f"log {log!r}")

    @_on_a_new_store
    def test_a_log_is_read_from_any_place_and_backwards(self, store: Store) -> None:
        lines = [_line("", n, "x" * (600_000 if n in (700, 701) else n % 300)) for n in range(1, 2501)]
        _append(store, Batch(_claim(store), lines))
        for after in (0, 1, 699, 700, 701, 1234, 2499, 2500, 9999):
            _expect(list(store.read("a", "", after)), _data(lines[after:]), f"the lines after {after}")
        _expect(list(store.read_back("a", "")), _data(lines[::-1]), "read_back")

    @_on_a_new_store
    def test_a_batch_that_comes_again_is_stored_once(self, store: Store) -> None:
        claim = _claim(store)
        for last in (2, 2, 4):
            _append(store, Batch(claim, _lines("", last) + _lines("child", last)))
        for log in ("", "child"):
            _expect(list(store.read("a", log)), _data(_lines(log, 4)), f"log {log!r}")

    @_on_a_new_store
    def test_batches_of_one_claim_are_stored_in_order(self, store: Store) -> None:
        claim = _claim(store)
        _append(store, *(Batch(claim, [_line("", n)], {"key": b"%d" % n}) for n in (1, 2, 3)))
        _expect(list(store.read("a", "")), _data(_lines("", 3)), "the log")
        _expect(store.blob("a", "key"), b"3", "the blob")

    @_on_a_new_store
    def test_a_blob_holds_any_bytes_and_its_last_value(self, store: Store) -> None:
        claim = _claim(store)
        for value in (bytes(range(256)) * 4096, b"short", b""):
            _append(store, Batch(claim, [], {"result-0a.txt": value}))
            _expect(store.blob("a", "result-0a.txt"), value, "the blob")
        _claim(store, "b")
        _expect(store.blob("b", "result-0a.txt"), None, "another conversation's blob")

    @_on_a_new_store
    def test_ids_are_opaque(self, store: Store) -> None:
        _append(store, *(Batch(_claim(store, id), _lines("", 1, id)) for id in _ODD_IDS))
        _expect(sorted(stored.id for stored in store.conversations()), sorted(_ODD_IDS), "the ids")
        for id in _ODD_IDS:
            _expect(list(store.read(id, "")), _data(_lines("", 1, id)), f"conversation {id!r}")

    @_on_a_new_store
    def test_a_conversation_has_one_writer(self, store: Store) -> None:
        first = _claim(store)
        _expect((first.conversation, first.held), ("a", True), "a new claim")
        _expect(_in_use(lambda: _claim(store)), True, "a second claim raises InUse")
        _expect(_in_use(lambda: store.delete("a")), True, "delete raises InUse")
        _append(store, Batch(first, _lines("", 1)))
        first.release()
        second = _claim(store)
        first.release()
        _expect((first.held, second.held), (False, True), "held, for the old claim and the new")
        _expect(_in_use(lambda: _claim(store)), True, "a third claim raises InUse")
        _expect(second.mend(""), None, "what mend dropped from a whole log")
        _append(store, Batch(second, [_line("", 2)]))
        _expect(list(store.read("a", "")), _data(_lines("", 2)), "the log")

    @_on_a_new_store
    def test_one_of_many_claimants_wins(self, store: Store) -> None:
        won: list[Claim] = []
        with ThreadPoolExecutor(8) as threads:
            for number in range(10):
                ids = [f"race-{number}"] * 8
                list(threads.map(lambda id: _in_use(lambda: won.append(_claim(store, id))), ids))
                _expect(len(won), number + 1, "the claims granted")

    @_on_a_new_store
    def test_a_lost_claim_stores_nothing_and_fails_no_other(self, store: Store) -> None:
        old, other = _claim(store), _claim(store, "b")
        old.release()
        _claim(store)
        failures = store.append([Batch(old, _lines("", 1), {"key": b"x"}), Batch(other, _lines("", 1))])
        _expect([isinstance(failures[0], ClaimLost), failures[1]], [True, None], "ClaimLost, and no failure")
        _expect((store.logs("a"), store.blob("a", "key")), ([], None), "what the lost claim stored")
        _expect(list(store.read("b", "")), _data(_lines("", 1)), "the other's log")

    @_on_a_new_store
    def test_a_batch_is_stored_whole_or_not_at_all(self, store: Store) -> None:
        """A store may take the odd key or refuse it."""
        [failure] = store.append([Batch(_claim(store), _lines("", 1), {"good": b"x", "../\0": b"x"})])
        _expect(isinstance(failure, TranscriptError | None), True, "the failure is a TranscriptError")
        expected = ([], None) if failure else ([""], b"x")
        _expect((store.logs("a"), store.blob("a", "good")), expected, "what the batch stored")

    @_on_a_new_store
    def test_conversations_are_listed_with_their_state(self, store: Store) -> None:
        states = {"done": (True, False, None), "busy": (False, True, None), "silent": (None,)}
        for id, changes in states.items():
            claim = _claim(store, id)
            for number, unfinished in enumerate(changes, 1):
                _append(store, Batch(claim, [_line("", number)], unfinished=unfinished))
            claim.release()
        _claim(store, "new")
        listed = store.conversations()
        held = {stored.id: stored.held for stored in listed}
        _expect(held, {"done": False, "busy": False, "silent": False, "new": True}, "held")
        times = [stored.updated for stored in listed]
        _expect(times, sorted(times, reverse=True), "newest first")
        known = {stored.id: stored.unfinished for stored in listed if stored.unfinished is not None}
        _expect(known, {id: id == "busy" for id in known.keys() & {"done", "busy"}}, "unfinished")
        left = {stored.id for stored in store.conversations(unfinished=True)}
        _expect(left, {id for id in held if known.get(id) is not False}, "those that may have work left")

    @_on_a_new_store
    def test_a_deleted_conversation_starts_afresh(self, store: Store) -> None:
        for id in ("a", "b"):
            claim = _claim(store, id)
            _append(store, Batch(claim, _lines("", 2) + _lines("x/y", 1), {"key": b"x"}, unfinished=False))
            claim.release()
        store.delete("a")
        _expect([stored.id for stored in store.conversations()], ["b"], "conversations")
        _append(store, Batch(_claim(store), _lines("", 1, "new")))
        _expect(list(store.read("a", "")), _data(_lines("", 1, "new")), "the new log")
        _expect((store.logs("a"), store.blob("a", "key")), ([""], None), "the logs and the blob")
        _expect((sorted(store.logs("b")), store.blob("b", "key")), (["", "x/y"], b"x"), "the other's")

    @_on_a_new_store
    def test_readers_see_whole_lines_while_it_is_written(self, store: Store) -> None:
        claim, lines = _claim(store), _lines("", 50, "x" * 20_000)
        with ThreadPoolExecutor(1) as thread:
            writes = [thread.submit(_append, store, Batch(claim, [line])) for line in lines]
            while not writes[-1].done():
                seen = list(store.read("a", ""))
                _expect(seen, _data(lines[: len(seen)]), "the log so far")
            for write in writes:
                write.result()

    def test_closing_ends_every_claim(self) -> None:
        with closing(self.make_store()) as store:
            claim = _claim(store)
        _expect(claim.held, False, "held")
