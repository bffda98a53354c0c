"""What code had been given before, read back from its agent's log.

An *attempt* is one pass of some code, however often a restart cuts it short: a function's answer to one
prompt, or one call of a tool. It gets back every result of its own. From the attempts that failed just before
it, it also gets the children that had completed.
"""

import hashlib
import re
from collections import Counter
from typing import NamedTuple

import msgspec

from retinue.protocol import records as r
from retinue.transcript.reading import encode, payload_of, read_records
from retinue.transcript.transcript import Transcript
from retinue.transcript.writer import Writer

_TYPE = re.compile(rb'\{"v":[^{]{0,80}"type":"(tool-ended|code-completed|run-started|rewind)"')


class Step(NamedTuple):
    """The parts of the id of a call that code makes. `name` is its key, or its content and occurrence."""

    attempt: str
    name: str
    content: str = ""

    @property
    def id(self) -> str:
        return "-".join(filter(None, self))


class Journal:
    """A script inherits only within its run, and a tool of the application's does not inherit at all."""

    def __init__(self, transcript: Transcript, attempt: str, by: r.Starter) -> None:
        self._transcript, self._by, self._inherits = transcript, by, by != "tool"
        self.attempt = _digest(attempt)[:12]
        self._occurrences = Counter[int]()
        self._own: dict[str, r.CallEnded] = {}
        self._inherited: dict[tuple[str, str], r.CallEnded] = {}
        self._content_of_key: dict[str, str] = {}

    def step(self, content: object, key: str | None = None) -> Step:
        digest = _digest(content)
        if key is not None:
            step = Step(self.attempt, _digest(key), digest)
            if self._content_of_key.setdefault(step.name, digest) != digest:
                raise ValueError(f"the key {key!r} has already been used for something else")
            return step
        self._occurrences[number := int(digest, 16)] += 1  # as a number it takes half the memory
        return Step(self.attempt, f"{digest}_{self._occurrences[number]}")

    def take(self, step: Step) -> r.CallEnded | None:
        return self._own.pop(step.id, None) or self._inherited.pop(step[1:], None)

    async def load(self) -> None:
        """All that has been recorded must be in the store by now."""
        writer = self._transcript.writer
        assert writer is not None
        for known in self._transcript.history.side_calls.values():
            if known.by:
                self._note_key(Step(*known.call.id.split("-")))
        await writer.read(lambda: self._read(writer))

    def _read(self, writer: Writer) -> None:
        for line in writer.store.read_back(writer.conversation, self._transcript.log):
            if not _TYPE.match(line):
                continue
            (record,) = read_records([line], self._transcript.name, blob=writer.blob)
            match payload_of(record):
                case r.CallEnded(by=self._by, abandoned=False) as ended:
                    self._keep(ended)
                case r.CodeCompleted(by=self._by) as completed if completed.attempt != self.attempt:
                    if self._by == "code":
                        return
                    self._inherits = False  # two scripts can overlap, so more of its own may follow
                case r.RunOpened() if self._by != "code":
                    return
                case r.Rewound():
                    return

    def _keep(self, ended: r.CallEnded) -> None:
        step = Step(*ended.result.call_id.split("-"))
        if step.attempt == self.attempt:
            self._own[step.id] = ended
            self._note_key(step)
        elif self._inherits and ended.child and ended.child.outcome == "completed":
            # The run that started it has paid for it.
            child = msgspec.structs.replace(ended.child, spent=None)
            self._inherited.setdefault(step[1:], msgspec.structs.replace(ended, child=child))

    def _note_key(self, step: Step) -> None:
        if step.content and step.attempt == self.attempt:
            self._content_of_key[step.name] = step.content


def _digest(value: object) -> str:
    return hashlib.sha256(encode(value)).hexdigest()[:24]
