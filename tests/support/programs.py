"""Runs the docs' programs side by side, as a reader does in several terminals."""

import os
import re
import subprocess
import sys

PATIENCE = 60  # seconds
PYTHON = os.environ.get("INSTALLED_PYTHON", sys.executable)  # set by tests/project/installed.sh


class Program:
    """A Python process whose stdout and stderr go to one file."""

    def __init__(self, arguments, log, **how):
        self._log = log
        with log.open("w") as output:
            command = [PYTHON, "-u", *arguments]
            self.process = subprocess.Popen(command, stdout=output, stderr=output, **how)

    def find(self, pattern):
        return re.search(pattern, self._log.read_text())

    def finish(self):
        """The lines that it printed, once it has ended well."""
        assert self.process.wait(PATIENCE) == 0, self._log.read_text()
        return self._log.read_text().splitlines()


class Programs:
    """Starts programs in one folder, and kills those that are left at the end."""

    def __init__(self, folder, env):
        self._folder, self._env, self._started = folder, {**os.environ, **env}, []

    def start(self, *arguments):
        log = self._folder / f"program-{len(self._started)}.log"
        self._started.append(program := Program(arguments, log, cwd=self._folder, env=self._env))
        return program

    def run(self, *arguments):
        return self.start(*arguments).finish()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for program in self._started:
            program.process.kill()
            program.process.wait()
