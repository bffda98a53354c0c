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


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def _takes_connections(process, address):
    deadline = time.monotonic() + 30
    while process.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(psycopg.OperationalError), psycopg.connect(address):
            return True
        time.sleep(0.05)
    return False


def sql(dsn, statement):
    with psycopg.connect(dsn, autocommit=True) as connection:
        cursor = connection.execute(statement)
        return cursor.fetchall() if cursor.description else None


class Server:
    def __init__(self, folder):
        self.password = secrets.token_hex(8)
        self.port = _free_port()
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
        if not _takes_connections(self._process, self._address):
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

    @contextlib.contextmanager
    def losing_commits(self):
        """What is committed inside the block is gone after it, as in a failover to a standby that lagged."""
        data, standby = self._folder / "data", self._folder / "standby"
        self.stop()
        subprocess.run(["cp", "-a", data, standby], check=True)
        self.start()
        yield
        self.stop()
        shutil.rmtree(data)
        standby.rename(data)
        self.start()

    @contextlib.contextmanager
    def pooled(self):
        """A new database's address through PgBouncer in transaction mode, with one session, and its own."""
        program = shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin")
        if not program:
            pytest.fail("PgBouncer is not on the PATH: install it (apt-get install pgbouncer)")
        name, port = f"test_{next(self._schemas)}", _free_port()
        sql(self._address, f"CREATE DATABASE {name}")
        (self._folder / "users").write_text(f'"retinue" "{self.password}"')
        (self._folder / "pgbouncer.ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={self.port}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
            "auth_type = scram-sha-256\nauth_file = users\npool_mode = transaction\ndefault_pool_size = 1\n"
        )
        direct = f"{self._address.rpartition('/')[0]}/{name}"
        pooled = direct.replace(f":{self.port}/", f":{port}/")
        with subprocess.Popen([program, "-q", "pgbouncer.ini"], **self._how) as process:
            try:
                assert _takes_connections(process, pooled), "PgBouncer did not start"
                yield pooled, direct
            finally:
                process.kill()

    def new_dsn(self):
        """The address of an empty schema."""
        schema = f"test_{next(self._schemas)}"
        sql(self._address, f"CREATE SCHEMA {schema}")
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
