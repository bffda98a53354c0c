"""A process that runs out of file descriptors or of threads for a moment."""

import builtins
import contextlib
import errno
import io
import itertools
import os
import threading

import pytest

_OPENERS = [(os, "open"), (os, "scandir"), (os, "listdir"), (os, "pipe"), (io, "open"), (builtins, "open")]


class Shortage:
    """Fails the requests for a descriptor whose numbers are `failing`, on whichever thread they are made."""

    def __init__(self, failing):
        self.failing, self.struck, self._numbers = failing, [], itertools.count()

    @contextlib.contextmanager
    def lasting(self):
        with pytest.MonkeyPatch.context() as patch:
            for module, name in _OPENERS:
                patch.setattr(module, name, self._in_place_of(getattr(module, name)))
            yield

    def _in_place_of(self, opener):
        def opens(*arguments, **options):
            needs_one = not (arguments and isinstance(arguments[0], int))
            if needs_one and next(self._numbers) in self.failing:
                self.struck.append((opener.__name__, *arguments[:1]))
                raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
            return opener(*arguments, **options)

        return opens


def shortages(length=1):
    """Yields one for each place in turn, until one comes too late to strike."""
    for first in itertools.count():
        yield (shortage := Shortage(range(first, first + length)))
        if not shortage.struck:
            assert first > 0, "nothing was opened"
            return


@contextlib.contextmanager
def no_thread_if(is_refused):
    start = threading.Thread.start

    def starts(thread):
        if is_refused(thread):
            raise RuntimeError("can't start new thread")
        start(thread)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(threading.Thread, "start", starts)
        yield


def no_thread_for(name):
    return no_thread_if(lambda thread: thread.name.startswith(name))
