"""The right to write a tree of transcripts, and the keys that must stay out of them."""

import os
import threading
from pathlib import Path
from typing import Any

from retinue.transcript.folders import top_of_tree
from retinue.transcript.reading import TranscriptError

_KEY_VARIABLES = ("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "OLLAMA_API_KEY")
_SHORTEST_KEY = 16  # shorter values are placeholders for local servers, and would match ordinary text


class Claim:
    """It costs one open file, however many descendants there are."""

    def __init__(self, path: Path | None) -> None:
        self.held = True
        self.writing = threading.RLock()  # an application's own records may come from any thread
        self._keys: frozenset[bytes] = frozenset()
        for name in _KEY_VARIABLES:
            self.keep_out(os.environ.get(name))
        self._lock: Any = None
        if path is not None:
            import filelock

            self._lock = filelock.FileLock(f"{top_of_tree(path)}.lock", mode=0o600, thread_local=False)
            try:
                self._lock.acquire(blocking=False)
            except filelock.Timeout:
                raise TranscriptError(
                    f"{path} is in use: another process or Session is writing to it"
                ) from None

    def release(self) -> None:
        self.held = False
        if self._lock is not None:
            self._lock.release()

    def keep_out(self, key: str | None) -> None:
        if key and len(key) >= _SHORTEST_KEY:
            self._keys |= {key.encode(errors="replace")}

    def without_keys(self, data: bytes) -> bytes:
        for key in self._keys:
            data = data.replace(key, b"[key removed]")
        return data
