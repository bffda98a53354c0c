import pytest

from retinue.stores import FileStore
from retinue.stores.memory import MemoryStore
from retinue.testing import StoreConformance


class TestMemory(StoreConformance):
    def make_store(self):
        return MemoryStore()


class TestFiles(StoreConformance):
    @pytest.fixture(autouse=True, params=[False, True], ids=["plain", "sync"])
    def _options(self, tmp_path, request):
        self.folder, self.sync = tmp_path / "state", request.param

    def make_store(self):
        return FileStore(self.folder, sync=self.sync)
