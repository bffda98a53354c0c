"""A module of this package that runs as a process of its own, for as long as we live. It is for Linux."""

import os
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from io import BufferedRandom

from retinue.processes.caller import c_call

# Resolved now, since a command could point the link in a project's virtual environment elsewhere.
BARE_PYTHON = (os.path.realpath(sys.executable), "-I", "-S")
# It forks, so that we have no child to wait for. It stays small by leaving out the package's `__init__`.
_START = """
import importlib, os, socket, sys
sys.modules["retinue"] = package = type(sys)("retinue")
package.__path__ = [sys.argv[1]]
main = importlib.import_module(sys.argv[2]).main
if not os.fork():
    main(socket.socket(fileno=0))
"""
_CLOSE_ON_EXEC = 1


def file_in_memory() -> BufferedRandom:
    """Asks the C library, since a Python that is built for old systems, such as conda's, lacks this call."""
    return open(c_call("memfd_create", b"retinue", _CLOSE_ON_EXEC), "w+b")


class Helper:
    """Runs a module's `main`, with a socket to `receive` from. It may use the standard library only.

    It is started on first use, and again if someone has ended it.
    """

    def __init__(self, module: str) -> None:
        self._module = module
        self._socket: socket.socket | None = None
        self._lock = threading.Lock()
        os.register_at_fork(after_in_child=self._forget_parent)

    def send(self, text: Callable[[], str], *files: int) -> None:
        """Sends a message. `text` is called in its turn, so that the latest message has the latest news."""
        with self._lock, file_in_memory() as message:
            message.write(text().encode())
            message.seek(0)
            if self._socket is not None:
                with suppress(ConnectionError):
                    socket.send_fds(self._socket, [b"."], [message.fileno(), *files], socket.MSG_NOSIGNAL)
                    return
                self._socket.close()
            self._socket = None
            self._socket = self._start()
            socket.send_fds(self._socket, [b"."], [message.fileno(), *files])

    def _start(self) -> socket.socket:
        ours, its = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with ours, its:
            ours.setblocking(True)  # whatever the application has given to `socket.setdefaulttimeout`
            its.setblocking(True)
            subprocess.run(
                [*BARE_PYTHON, "-c", _START, os.path.dirname(os.path.dirname(__file__)), self._module],
                stdin=its.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                cwd="/",
                env={name: os.environ[name] for name in ("LD_LIBRARY_PATH",) if name in os.environ},
                start_new_session=True,
                check=True,
                timeout=10,
            )
            return ours.dup()

    def _forget_parent(self) -> None:
        """Closes the socket in a forked child, which would otherwise hide its parent's death."""
        if self._socket is not None:
            self._socket.close()
        self._socket, self._lock = None, threading.Lock()


def receive(parent: socket.socket) -> tuple[bytes, list[int]] | None:
    """Gives a message's text and files, or `None` once the parent has died."""
    if not (files := socket.recv_fds(parent, 1, 2)[1]):
        return None
    with open(files[0], "rb") as text:
        return text.read(), files[1:]
