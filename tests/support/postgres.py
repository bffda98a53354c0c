"""A real PostgreSQL on loopback. Import both fixtures into a conftest.py, and mark the tests `postgres`."""

import contextlib
import itertools
import os
import pwd
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import psutil
import psycopg
import pytest


def _programs():
    found = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    if not found:
        pytest.fail("PostgreSQL's initdb is not on the PATH: install the server (apt-get install postgresql)")
    return Path(found).resolve().parent


class Server:
    def __init__(self, folder):
        self.password = secrets.token_hex(8)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self._folder, self._programs, self._process = folder, _programs(), None
        self._schemas = itertools.count()
        self._how = {"cwd": folder, "env": {"LC_ALL": "C"}}
        (folder / "password").write_text(self.password)
        if os.geteuid() == 0:  # the server refuses to run as root
            nobody = pwd.getpwnam("nobody")
            self._how |= {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
            for path in (folder, folder / "password"):
                os.chown(path, nobody.pw_uid, nobody.pw_gid)
        options = "-D data -U retinue --pwfile password -A scram-sha-256 -E UTF8 --no-sync".split()  # noqa: SIM905
        subprocess.run(
            [self._programs / "initdb", *options], check=True, stdout=subprocess.DEVNULL, **self._how
        )
        self._address = f"postgresql://retinue:{self.password}@127.0.0.1:{self.port}/postgres"

    def start(self):
        """Returns when it takes connections."""
        if self._process is None:
            command = [self._programs / "postgres", "-D", "data", "-h", "127.0.0.1", "-p", str(self.port)]
            # The tests kill the server and never the machine, so what it wrote needs no sync.
            command += ["-k", "", "-F"]
            with open(self._folder / "log", "ab") as log:
                self._process = subprocess.Popen(command, stdout=log, stderr=log, **self._how)
        deadline = time.monotonic() + 30
        while self._process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(psycopg.OperationalError), psycopg.connect(self._address):
                return
            time.sleep(0.05)
        pytest.fail(f"PostgreSQL did not start:\n{(self._folder / 'log').read_text()[-2000:]}")

    def stop(self):
        """As in a crash: the next start recovers from the write-ahead log."""
        if self._process is not None:
            self._process.send_signal(signal.SIGQUIT)
            self._process.wait()
            self._process = None

    @contextlib.contextmanager
    def frozen(self):
        """Connections stay open, and nothing answers."""
        main = psutil.Process(self._process.pid)
        main.suspend()
        processes = [main, *main.children()]
        try:
            for process in processes:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.suspend()
            yield
        finally:
            for process in processes:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.resume()

    def new_dsn(self):
        """The address of an empty schema."""
        schema = f"test_{next(self._schemas)}"
        with psycopg.connect(self._address, autocommit=True) as connection:
            connection.execute(f"CREATE SCHEMA {schema}")
        return f"{self._address}?options=-csearch_path%3D{schema}"


@pytest.fixture(scope="session")
def postgres():
    # Not under pytest's own temporary folder, which only its owner may enter.
    with (
        tempfile.TemporaryDirectory(prefix="retinue-postgres-") as folder,
        pytest.MonkeyPatch.context() as patch,
    ):
        for name in [name for name in os.environ if name.startswith("PG")]:
            patch.delenv(name)
        server = Server(Path(folder))
        try:
            yield server
        finally:
            server.stop()


@pytest.fixture
def dsn(postgres):
    postgres.start()
    return postgres.new_dsn()
