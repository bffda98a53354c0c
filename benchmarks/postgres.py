"""A PostgreSQL for one benchmark. Unlike that of the tests, it syncs each commit to the disk."""

import contextlib
import os
import shutil
import subprocess
import tempfile
from pathlib import Path


@contextlib.contextmanager
def postgres():
    """Gives its address: a socket in a private folder."""
    initdb = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    if not initdb:
        raise SystemExit(
            "PostgreSQL's initdb is not on the PATH: install the server, or leave this table out"
        )
    user = "nobody" if os.geteuid() == 0 else None  # the server refuses to run as root
    with tempfile.TemporaryDirectory() as folder:

        def run(program, *arguments):
            command = [Path(initdb).resolve().with_name(program), "-D", "data", *arguments]
            subprocess.run(command, check=True, cwd=folder, env={}, user=user, stdout=subprocess.DEVNULL)

        if user:
            shutil.chown(folder, user)
        run("initdb", "-U", "benchmark", "-A", "trust", "-E", "UTF8", "--no-sync")
        run("pg_ctl", "-l", "log", "-o", f"-h '' -k {folder}", "start")
        try:
            yield f"postgresql://benchmark@/postgres?host={folder}"
        finally:
            run("pg_ctl", "-m", "immediate", "stop")
