"""The `retinue` command as a real process, in pipes or on a pseudo-terminal."""

import contextlib
import json
import os
import pty
import re
import select
import subprocess
import sys
import termios
import time
from pathlib import Path

import psutil

from retinue.protocol import ToolCall

COMMAND = [sys.executable, "-m", "retinue"]
MODEL = ["--model", "openai:test-model"]
EARLY_MCP_SERVER = {"command": sys.executable, "args": [str(Path(__file__).with_name("mcp_early_server.py"))]}
_STYLE_OR_MOVE = re.compile(r"\x1b\[[0-9;?]*[mKJAhl]")
# Makes the terminal the controlling one, as a shell would, so that Ctrl-C is a signal.
_LOGIN = "import os, sys; os.login_tty(os.dup(0)); os.execv(sys.argv[1], sys.argv[1:])"


def call(tool, /, **arguments):
    return ToolCall("", tool, json.dumps(arguments))


def environment(server=None, **more):
    outside = {name: value for name, value in os.environ.items() if name not in ("COLUMNS", "LINES")}
    return {**outside, **(server.env if server else {}), **more}


@contextlib.contextmanager
def started(*arguments, server=None, **options):
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    command = [*COMMAND, *map(str, arguments)]
    with subprocess.Popen(command, **{**pipes, "env": environment(server), **options}) as process:
        try:
            yield process
        finally:
            process.kill()


def retinue(*arguments, server=None, input=b"", **options):
    """Runs it to its end. The output is decoded with its line ends untouched."""
    with started(*arguments, server=server, stdin=subprocess.PIPE, **options) as process:
        out, err = process.communicate(input, timeout=55)
    return subprocess.CompletedProcess(arguments, process.returncode, out.decode(), err.decode())


def wait_until(condition, seconds=30):
    """For what another process does, which sets no event in this one."""
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def wait_until_gone(processes):
    def is_gone(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE  # in a container, nobody may reap it
        except psutil.NoSuchProcess:
            return True

    wait_until(lambda: all(map(is_gone, processes)), 10)


class Terminal:
    def __init__(self, *arguments, server=None, cwd=None, term="xterm-256color"):
        self._master, self._slave = pty.openpty()
        termios.tcsetwinsize(self._slave, (30, 120))
        self._data, self._seen = b"", 0
        self.process = subprocess.Popen(
            [sys.executable, "-c", _LOGIN, *COMMAND, *map(str, arguments)],
            stdin=self._slave,
            stdout=self._slave,
            stderr=self._slave,
            env=environment(server, TERM=term),
            cwd=cwd,
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self._master)
        os.close(self._slave)

    @property
    def raw(self):
        return self._data.decode(errors="ignore")

    @property
    def text(self):
        """Without the codes that colour and redraw."""
        return _STYLE_OR_MOVE.sub("", self.raw)

    @property
    def echoes(self):
        return bool(termios.tcgetattr(self._master)[3] & termios.ECHO)

    def type(self, keys):
        os.write(self._master, keys.encode())

    def expect(self, pattern):
        """The next match after the last one."""
        deadline = time.monotonic() + 50
        while not (match := re.compile(pattern).search(self.text, self._seen)):
            assert self._read() or self.process.poll() is None or self._read(), self.text[-3000:]
            assert time.monotonic() < deadline, self.text[-3000:]
        self._seen = match.end()
        return match

    def wait(self):
        while self._read() or self.process.poll() is None or self._read():
            pass
        return self.process.returncode

    def _read(self):
        data = b""
        if select.select([self._master], [], [], 0.05)[0]:
            with contextlib.suppress(OSError):
                data = os.read(self._master, 65536)
        self._data += data
        return bool(data)
