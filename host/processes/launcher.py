"""Whether a sandbox can be made on this machine, and by which program."""

import os
import shutil
import subprocess
import sys
from functools import lru_cache
from threading import Event

from retinue.system.shortage import SHORTAGES, raise_if_shortage

_ISOLATED = ("--unshare-pid", "--unshare-ipc", "--unshare-uts", "--cap-drop", "ALL")
_TRIAL = "--unshare-net --ro-bind / / --dev /dev --proc /proc --perms 0700 --tmpfs /tmp /bin/sh -c"
_TRIAL_SECONDS = 10


def launcher() -> tuple[str, ...]:
    """Gives the first words of a command line that makes a sandbox here, or none if none can be made."""
    return _working_launcher(os.environ.get("PATH", os.defpath)) if os.name == "posix" else ()


@lru_cache(maxsize=8)
def _working_launcher(path: str) -> tuple[str, ...]:
    """Tries each launcher once, since a container or a security module may forbid what is installed.

    A trial that a busy machine has spoilt raises, so that no command runs unconfined on account of it.
    """
    from retinue.processes.running import Job, capture
    from retinue.processes.terms import Terms  # these need POSIX

    launchers, terms = list[tuple[str, ...]](), None
    if sys.platform == "darwin":
        launchers, trial = [("/usr/bin/sandbox-exec",)], ["-p", "(version 1)(allow default)", "/usr/bin/true"]
    elif bwrap := shutil.which("bwrap", path=os.pathsep.join(filter(os.path.isabs, path.split(os.pathsep)))):
        # Root can do without a user namespace, in which other users' files would be out of its reach.
        launchers = [(bwrap, *_ISOLATED), (bwrap, "--unshare-user", *_ISOLATED)]
        trial = [*_TRIAL.split(), "echo > /tmp/free && ! echo > /tmp/guarded"]
        terms = Terms({"/tmp": ("", 0)}, "/guarded", [], {}, [], [])
    for words in launchers:
        try:
            code, _, errors = capture(Job([*words, *trial], "/", _TRIAL_SECONDS, terms=terms), Event())
        except ChildProcessError:  # SIGCHLD is ignored, which says nothing about the machine
            raise
        except (OSError, subprocess.CalledProcessError) as error:
            raise_if_shortage(error)
            continue
        if code == 0:
            return words
        if code is None or any(os.strerror(number) in errors for number in SHORTAGES):
            raise OSError(f"the sandbox could not be tried: {errors.strip() or 'the time ran out'}")
    return ()
