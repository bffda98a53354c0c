"""What every store must do, as tests that a user's own store can inherit."""

import contextlib
import json
import queue
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import wraps
from typing import Any

from retinue.protocol import Spent
from retinue.stores import Batch, Claim, ClaimLost, InUse, Item, Line, NotFound, Standing, Store, Stored
from retinue.stores.base import ERASED, EVENTS, POSTED, RELEASED, TranscriptError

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


def _claim(store: Store, conversation: str = "a", owner: str | None = None) -> Claim:
    return store.claim(conversation, lambda: None, owner)


def _expect(found: object, expected: object, what: str) -> None:
    if found != expected:
        raise AssertionError(f"{what}: expected {expected!r:.300}, and found {found!r:.300}")


def _append(store: Store, *batches: Batch) -> None:
    _expect(list(store.append(batches)), [None] * len(batches), "the failures of append")


def _leave(store: Store, conversation: str, standing: Standing, owner: str | None = None) -> None:
    claim = _claim(store, conversation, owner)
    _append(store, Batch(claim, [], standing=standing))
    claim.release()


def _take(store: Store, most: int) -> list[str]:
    return [claim.conversation for claim in store.claim_due(most, lambda _: None)]


def _found(store: Store, conversation: str = "a") -> Stored:
    if (found := store.find(conversation)) is None:
        raise AssertionError(f"conversation {conversation!r} was not found")
    return found


def _paged(store: Store, **filters: Any) -> list[str]:
    listed: list[Stored] = []
    while page := store.conversations(**filters, after=listed[-1].cursor if listed else None, limit=2):
        listed += page
    return [stored.id for stored in listed]


def _raises(kind: type[Exception], attempt: Callable[[], object]) -> bool:
    try:
        attempt()
    except kind:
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
        """Make an empty store. Each test calls this, and closes the store."""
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
        _expect(_raises(InUse, lambda: _claim(store)), True, "a second claim raises InUse")
        _append(store, Batch(first, _lines("", 1)))
        first.release()
        second = _claim(store)
        first.release()
        _expect((first.held, second.held), (False, True), "held, for the old claim and the new")
        _expect(_raises(InUse, lambda: _claim(store)), True, "a third claim raises InUse")
        _expect(second.mend(""), None, "what mend dropped from a whole log")
        _append(store, Batch(second, [_line("", 2)]))
        _expect(list(store.read("a", "")), _data(_lines("", 2)), "the log")

    @_on_a_new_store
    def test_one_of_many_claimants_wins(self, store: Store) -> None:
        won: list[Claim] = []
        with ThreadPoolExecutor(8) as threads:
            for number in range(10):
                ids = [f"race-{number}"] * 8
                list(threads.map(lambda id: _raises(InUse, lambda: won.append(_claim(store, id))), ids))
                _expect(len(won), number + 1, "the claims granted")

    @_on_a_new_store
    def test_what_was_released_is_free_whatever_other_threads_do(self, store: Store) -> None:
        def take_and_leave(id: str) -> bool:
            return any(_raises(InUse, lambda: _claim(store, id).release()) for _ in range(20))

        with ThreadPoolExecutor(4) as threads:
            _expect(list(threads.map(take_and_leave, "abcd")), [False] * 4, "InUse after a release")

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
    def test_no_log_ever_has_a_gap(self, store: Store) -> None:
        for id, numbers in (("late", [3]), ("holed", [2, 4])):
            claim = _claim(store, id)
            _append(store, Batch(claim, _lines("child", 1)))
            [failure] = store.append([Batch(claim, [_line("", 1), *(_line("child", n) for n in numbers)])])
            _expect(isinstance(failure, ClaimLost), True, "a gap is ClaimLost")
            _expect((store.logs(id), len(list(store.read(id, "child")))), (["child"], 1), "what was stored")

    @_on_a_new_store
    def test_an_item_is_posted_once_and_taken_with_a_write(self, store: Store) -> None:
        items = [Item(key, key[:3].encode(errors="replace")) for key in ("z", "", "\0\ud800'", "é" * 500)]
        _expect([store.post("a", item) for item in items], [True] * 4, "the first posts")
        _expect((store.mail("a"), store.mail("b")), (items, []), "the mail")
        claim = _claim(store)
        _append(store, Batch(claim, _lines("", 1), standing=Standing("idle"), taken=["z", ""]))
        _expect([store.post("a", Item(item.key, b"again")) for item in items], [False] * 4, "the repeats")
        _expect(
            (store.mail("a"), _found(store).state), (items[2:], "working"), "the mail left, and the state"
        )
        _append(store, Batch(claim, [], standing=Standing("idle"), taken=[item.key for item in items]))
        claim.release()
        _expect((store.mail("a"), _found(store).state, store.next_due()), ([], "idle", None), "with no mail")
        claim = _claim(store)
        store.post("a", Item("late", b""))
        _expect(claim.release(), True, "a release that leaves mail")

    @_on_a_new_store
    def test_a_glance_agrees_with_the_other_reads(self, store: Store) -> None:
        lines = [
            *_lines("", 99),
            _line("", 100, "x" * 10**5),
            _line("", 101),
            *_lines("b/c", 70),
            _line("a", 1),
        ]
        _append(store, Batch(_claim(store), lines))
        store.post("a", Item("k", b"x"))
        for id in ("a", "absent"):
            glance = store.glance(id)
            _expect(list(glance.mail), store.mail(id), "a glance at the mail")
            _expect(glance.is_blank and id == "a", False, "whether one that has lines is blank")
            for log, newest_first in glance.logs.items():
                _expect(list(newest_first), list(store.read_back(id, log)), f"a glance at the log {log!r}")

    @_on_a_new_store
    def test_without_make_nothing_is_made(self, store: Store) -> None:
        for attempt in (
            lambda: store.claim("a", lambda: None, make=False),
            lambda: store.post("a", Item("k", b""), make=False),
        ):
            with contextlib.suppress(NotFound):
                attempt()
                raise AssertionError("a conversation that does not exist was found")
        _expect(store.find("a"), None, "what was made")
        store.post("a", Item("k", b""))
        _expect(store.post("a", Item("l", b""), "acme", make=False), True, "a post to one that exists")
        _expect(store.claim("a", lambda: None, make=False).owner, "acme", "the owner of its claim")

    @_on_a_new_store
    def test_another_owner_finds_nothing(self, store: Store) -> None:
        _leave(store, "a", Standing())
        claim = _claim(store, "a", "acme")
        _expect(_raises(NotFound, lambda: _claim(store, "a", "rival")), True, "claim raises NotFound")
        claim.release()
        _expect(_raises(NotFound, lambda: store.post("a", Item("k", b""), "rival")), True, "so does post")
        _expect((store.mail("a"), store.conversations(owner="rival")), ([], []), "what the other left")
        _expect((store.post("a", Item("k", b"")), _found(store).owner), (True, "acme"), "a post by no owner")

    @_on_a_new_store
    def test_what_is_due_and_not_held_is_claimed_once(self, store: Store) -> None:
        later = float(int(time.time()) + 3600)
        for id, wake_at in (("done", None), ("asleep", later), ("late", 5.0), ("mailed", later + 1)):
            _leave(store, id, Standing("waiting", wake_at))
        _append(store, Batch(_claim(store, "held"), [], standing=Standing("working", 1.0)))
        store.post("mailed", Item("k", b""))
        _expect(store.next_due(), 5.0, "next_due")
        _expect((_take(store, 1), _take(store, 9), _take(store, 9)), (["late"], ["mailed"], []), "the claims")
        _expect((store.next_due(), _found(store, "late").held), (later, True), "next_due, and held")

    @_on_a_new_store
    def test_owners_take_turns(self, store: Store) -> None:
        for wake_at, id in enumerate(("a1", "a2", "a3", "a4", "a5", "b1", "b2"), 1):
            _leave(store, id, Standing("suspended", wake_at), owner=id[0])
        _expect(_take(store, 1) + _take(store, 1), ["a1", "b1"], "the first turn")
        store.post("c1", Item("k", b""), "c")
        _expect(sorted(_take(store, 3)), ["a2", "b2", "c1"], "the second turn")
        _expect(_take(store, 9), ["a3", "a4", "a5"], "the rest")

    @_on_a_new_store
    def test_conversations_are_listed_in_pages(self, store: Store) -> None:
        for number in range(9):
            standing = Standing("waiting", None, 99.0 - number // 2) if number % 3 else Standing()
            _leave(store, str(number), standing, owner="odd" if number % 2 else None)
        times = [stored.updated for stored in store.conversations()]
        _expect(times, sorted(times, reverse=True), "newest first")
        _expect(_paged(store), [stored.id for stored in store.conversations()], "the pages")
        _expect(sorted(_paged(store, owner="odd")), list("1357"), "an owner's")
        _expect(sorted(_paged(store, states=["idle", "blocked"])), list("036"), "those in some states")
        _expect(sorted(_paged(store, owner="odd", states=["waiting"])), list("157"), "an owner's in a state")
        _expect(_paged(store, asking=True), list("874521"), "those that ask")
        _expect(_paged(store, asking=True, owner="odd"), list("751"), "an owner's that ask")
        _expect(_raises(TranscriptError, lambda: store.conversations(after="?")), True, "a bad cursor raises")

    @_on_a_new_store
    def test_usage_counts_everything_once(self, store: Store) -> None:
        some = Spent(input_tokens=2**33, output_tokens=0, cost=0.25)
        for id, owner in (("a", "acme"), ("a", None), ("b", None)):
            claim = _claim(store, id, owner)
            for spent in (some, some, None, some + some):
                _append(store, Batch(claim, [], spent=spent))
            claim.release()
        two, four = some + some, some + some + some + some
        _expect(_found(store).spent, four, "a conversation's spend")
        store.delete("a")
        _expect((store.usage(), store.usage(owner="acme")), (four + two, four), "usage")
        _expect(store.usage(since=time.time() - 600), four + two, "recent usage")
        _expect((store.usage(since=time.time() + 600), store.usage(owner="x")), (Spent(), Spent()), "none")
        for owner, spent in (("acme", four), (None, two)):
            days = [day.spent for day in store.daily_usage() if day.owner == owner]
            _expect(sum(days, Spent()), spent, f"the daily usage of {owner}")

    @_on_a_new_store
    def test_listeners_hear_signals(self, store: Store) -> None:
        heard: queue.SimpleQueue[tuple[str, bytes]] = queue.SimpleQueue()
        end = store.listen(lambda *signal: heard.put(signal))
        _leave(store, "done", Standing())
        _leave(store, "a", Standing("waiting", 1.0))
        store.post("a", Item("k", b""))
        store.signal(("a/b", b"\0" * 4096), ("c", b""))
        store.delete("a")
        signals = [("a", RELEASED), ("a", POSTED), ("a/b", b"\0" * 4096), ("c", b""), ("a", ERASED)]
        _expect([heard.get(timeout=10) for _ in signals], signals, "the signals")
        end()
        store.signal(("a", b""))
        _expect(heard.empty(), True, "nothing is heard after the end")

    @_on_a_new_store
    def test_a_deleted_conversation_starts_afresh(self, store: Store) -> None:
        claims = {id: _claim(store, id) for id in ("a", "b")}
        for id, claim in claims.items():
            _append(store, Batch(claim, _lines("", 2) + _lines("x/y", 1), {"key": b"x"}))
            store.post(id, Item("k", b""))
        store.delete("a")
        [failure] = store.append([Batch(claims["a"], [_line("", 3)])])
        _expect(isinstance(failure, ClaimLost), True, "its writer gets ClaimLost")
        _expect((store.find("a"), store.mail("a")), (None, []), "what is left")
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
