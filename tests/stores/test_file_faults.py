import os
import stat

import pytest

from retinue.stores import Batch, FileStore, InUse, journal

from support.stores import claim, line, numbers, program, put

LOGS = ("", "x-1", "x-1/y-2")
both_modes = pytest.mark.parametrize("sync", [False, True], ids=["plain", "sync"])

# Forks a writer for each point, which is killed half way through that write, until one gets to the end.
KILLED_AT_EACH_WRITE = """
    import itertools, signal
    def write_until(point, folder):
        store = FileStore(folder, sync=sys.argv[2] == "True")
        claims = [claim(store, id) for id in "ab"]
        writes, pwrite = itertools.count(), os.pwrite
        def dying(file, data, offset):
            if next(writes) == point:
                pwrite(file, data[: len(data) // 2], offset)
                os.kill(os.getpid(), signal.SIGKILL)
            return pwrite(file, data, offset)
        os.pwrite = dying
        for number in (1, 2):
            lines = [line(number, log) for log in ("", "x-1", "x-1/y-2")]
            store.append([Batch(each, lines, {"key": b"%d" % number * 9}) for each in claims])
            open(f"{folder}/acknowledged-{number}", "w").close()
        os._exit(0)
    for point in itertools.count():
        if not os.fork():
            write_until(point, f"{sys.argv[1]}/{point}")
        if not os.wait()[1]:
            break
"""


def output(code, *arguments):
    with program(code, *arguments) as process:
        return process.stdout.read()


@pytest.mark.guarantee("store.atomic")
@both_modes
def test_a_batch_killed_in_any_write_is_whole_or_absent(tmp_path, sync):
    output(KILLED_AT_EACH_WRITE, tmp_path, sync)
    outcomes = []
    for folder in tmp_path.iterdir():
        for store, id in ((FileStore(folder), "a"), FileStore.of_file(folder / "b.jsonl")):
            claim(store, id).release()
            stored = len(numbers(store, id))
            for log in LOGS:
                assert list(store.read(id, log)) == [line(number + 1).data for number in range(stored)]
            assert store.blob(id, "key") == (b"%d" % stored * 9 if stored else None)
            assert stored >= len(list(folder.glob("acknowledged-*")))
            outcomes.append(stored)
        assert [*folder.glob("*.writer"), *folder.rglob(".*")] == []
    assert set(outcomes) == {0, 1, 2} and len(outcomes) > 30


class PowerCut:
    """Keeps what each file and folder held when it was last synced."""

    def __init__(self, monkeypatch):
        self.synced, self.syncs, self._open = {}, 0, []
        monkeypatch.setattr(os, "fsync", self._sync)

    def _sync(self, file):
        self.syncs += 1
        status = os.fstat(file)
        self._open.append(os.open(f"/proc/self/fd/{file}", os.O_RDONLY))  # so that no inode is used again
        if stat.S_ISDIR(status.st_mode):
            content = {entry.name: (entry.inode(), entry.is_dir()) for entry in os.scandir(file)}
        else:
            content = os.pread(self._open[-1], status.st_size, 0)
        self.synced[status.st_ino] = content

    def survivors(self, inode, target):
        target.mkdir()
        for name, (below, is_folder) in self.synced.get(inode, {}).items():
            if is_folder:
                self.survivors(below, target / name)
            else:
                (target / name).write_bytes(self.synced.get(below, b""))
        return target

    def close(self):
        for file in self._open:
            os.close(file)


@pytest.fixture
def power(monkeypatch):
    if not os.path.isdir("/proc/self/fd"):
        pytest.skip("needs /proc")
    power = PowerCut(monkeypatch)
    yield power
    power.close()


def test_with_sync_all_that_was_acknowledged_survives_a_power_cut(tmp_path, power, monkeypatch):
    monkeypatch.setattr(journal, "ROUND_BYTES", 1500)
    store = FileStore(tmp_path / "state", sync=True)
    claims, cuts = {id: claim(store, id) for id in "ab"}, []
    for number in range(1, 9):
        lines = [line(number, log) for log in LOGS]
        store.append([Batch(each, lines, {"key": b"%d" % number}) for each in claims.values()])
        if number % 3 == 0:
            claims["b"].release()
            claims["b"] = claim(store, "b")
        cuts.append(power.survivors(tmp_path.stat().st_ino, tmp_path / f"cut-{number}"))
    for number, cut in enumerate(cuts, 1):
        after = FileStore(cut / "state")
        for id in "ab":
            claim(after, id)
            assert [numbers(after, id, log) for log in LOGS] == [list(range(1, number + 1))] * 3
            assert after.blob(id, "key") == b"%d" % number


def test_one_sync_serves_every_conversation_and_child_of_an_append(tmp_path, power):
    store = FileStore(tmp_path, sync=True)
    claims = [claim(store, f"c{number}") for number in range(10)]
    for number in (1, 2):
        store.append([Batch(each, [line(number, f"x-{n}") for n in range(10)]) for each in claims])
        assert power.syncs == 1 + number  # and one for the folder


def test_a_crash_does_not_bring_back_what_was_deleted(tmp_path):
    code = """
        store = FileStore(sys.argv[1], sync=True)
        kept, first = claim(store, "b"), claim(store)
        put(store, first, line(1), line(1, "x-1")), put(store, kept, line(1), line(1, "x-1"))
        first.release()
        store.delete("a")
        claim(store)
        os._exit(0)
    """
    output(code, tmp_path)
    (tmp_path / "b.jsonl").unlink()
    store = FileStore(tmp_path)
    claim(store), claim(store, "b")
    assert (store.logs("a"), numbers(store, "b")) == ([], [])


@both_modes
def test_a_write_that_fails_leaves_nothing_of_its_batch_even_after_a_crash(tmp_path, sync):
    (tmp_path / "a.jsonl").write_bytes(line(1, text="x" * 9_000).data + b"\n")
    code = """
        import resource
        store = FileStore(sys.argv[1], sync=sys.argv[2] == "True")
        full, other = claim(store), claim(store, "b")
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
        too_much = Batch(full, [line(1, "x-1"), line(2, text="x" * 2_000)], {"key": b"x"})
        print(*store.append([too_much, Batch(other, [line(1)])]), store.logs("a"), numbers(store))
        print(put(store, other, line(2, text="x" * 20_000)), put(store, other, line(2)))
        os._exit(0)
    """
    assert output(code, tmp_path, sync).replace(f"{tmp_path}/", "").splitlines() == [
        "cannot write a.jsonl: File too large None [''] [1]",
        "cannot write b.jsonl: File too large None",
    ]
    store = FileStore(tmp_path)
    assert (claim(store).mend(""), claim(store, "b").mend("")) == (None, None)
    assert (store.logs("a"), numbers(store), store.blob("a", "key")) == ([""], [1], None)
    assert list(store.read("b", "")) == [line(1).data, line(2).data]


def test_thousands_of_claims_need_few_descriptors_and_end_with_their_process(tmp_path):
    code = """
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (32, 32))
        store = FileStore(sys.argv[1])
        print(set(store.append([Batch(claim(store, f"c{n}"), [line(1)]) for n in range(2000)])))
        if not os.fork():
            print("forked")
        sys.stdin.read()
    """
    store = FileStore(tmp_path)
    with program(code, tmp_path) as process:
        assert [process.stdout.readline() for _ in range(2)] == ["{None}\n", "forked\n"]
        with pytest.raises(InUse):
            claim(store, "c1234")
        assert [stored.held for stored in store.conversations()] == [True] * 2000
        process.kill()
        process.wait()
        assert put(store, claim(store, "c1234"), line(2)) is None
        assert sum(stored.held for stored in store.conversations()) == 1


def test_running_out_of_descriptors_is_waited_out(tmp_path):
    code = """
        import contextlib, resource, threading
        from retinue.stores import disk
        resource.setrlimit(resource.RLIMIT_NOFILE, (32, 32))
        store, hoard = FileStore(sys.argv[1]), []
        def starved(work, relief=True):
            with contextlib.suppress(OSError):
                while True:
                    hoard.append(os.dup(0))
            if relief:
                threading.Timer(0.05, lambda: [os.close(hoard.pop()) for _ in range(3)]).start()
            return work()
        held = starved(lambda: claim(store))
        print(starved(lambda: put(store, held, line(1))), starved(lambda: numbers(store)))
        print(len(starved(store.conversations)))
        disk.DESCRIPTOR_WAIT_SECONDS = 0.05
        print(type(starved(lambda: put(store, held, line(2)), relief=False)).__name__)
        os.close(hoard.pop())
        print(put(store, held, line(2)), numbers(store))
    """
    assert output(code, tmp_path) == "None [1]\n1\nStoreUnreachable\nNone [1, 2]\n"


@pytest.mark.parametrize(
    "opened", ["FileStore(sys.argv[1]), 'a'", "FileStore.of_file(sys.argv[1] + '/a.jsonl')"]
)
def test_a_forked_child_leaves_the_parents_claim_alone(tmp_path, opened):
    code = f"""
        store, id = {opened}
        held = claim(store, id)
        if not os.fork():
            print(held.held, type(put(store, held, line(1))).__name__)
            held.release()
            store.close()
            sys.exit()
        os.wait()
        print(FileStore(sys.argv[1]).conversations()[0].held, put(store, held, line(2)), numbers(store))
    """
    assert output(code, tmp_path) == "False ClaimLost\nTrue None [2]\n"
