import pytest

from retinue.stores import FileStore, PostgresStore
from retinue.stores.sql_store import SqlStore
from retinue.stores.sqlite import InMemory, in_memory
from retinue.testing import StoreConformance


class TestMemory(StoreConformance):
    def make_store(self):
        return in_memory()


class TestFiles(StoreConformance):
    @pytest.fixture(autouse=True, params=[False, True], ids=["plain", "sync"])
    def _options(self, tmp_path, request):
        self.folder, self.sync = tmp_path / "state", request.param

    def make_store(self):
        return FileStore(self.folder, sync=self.sync)


@pytest.mark.postgres
class TestPostgres(StoreConformance):
    @pytest.fixture(autouse=True)
    def _options(self, dsn):
        self.dsn = dsn

    def make_store(self):
        return PostgresStore(self.dsn)


class Unfenced(SqlStore):
    def append(self, batches):
        return [None for _ in super().append(batches)]


class Unlocked(SqlStore):
    def claim(self, conversation, on_lost, owner=None, **how):
        self.close()
        return super().claim(conversation, on_lost, owner, **how)


class OffByOne(SqlStore):
    def read(self, conversation, log, after=0):
        return super().read(conversation, log, after - 1)


class Hoarding(SqlStore):
    def delete(self, conversation):
        pass


@pytest.mark.parametrize(
    ("faulty", "test"),
    [
        (Unfenced, "test_a_lost_claim_stores_nothing_and_fails_no_other"),
        (Unlocked, "test_a_conversation_has_one_writer"),
        (OffByOne, "test_a_log_is_read_from_any_place_and_backwards"),
        (Hoarding, "test_a_deleted_conversation_starts_afresh"),
    ],
)
def test_the_suite_finds_a_planted_fault(faulty, test):
    suite = StoreConformance()
    suite.make_store = lambda: faulty(InMemory())
    with pytest.raises(AssertionError, match="expected"):
        getattr(suite, test)()
