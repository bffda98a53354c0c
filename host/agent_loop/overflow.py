"""Results too long for a conversation: an excerpt goes in, and the whole text goes to a file."""

import atexit
import functools
import hashlib
import os
import shutil
import tempfile
from pathlib import Path
from typing import Annotated

import msgspec

from retinue.agent_loop import wording
from retinue.protocol import ToolCall, ToolResult, ToolSpec
from retinue.transcript.folders import make_private_folder

RESULT_LIMIT = 16_384
_PAGE = 12_000
_HEAD, _TAIL = 11_000, 1_000  # a result's last lines often hold its id or its verdict

READ_OVERFLOW = ToolSpec(
    "read_overflow",
    wording.READ_OVERFLOW,
    {
        "type": "object",
        "properties": {"path": {"type": "string"}, "offset": {"type": "integer", "minimum": 0}},
        "required": ["path"],
    },
)


class _Page(msgspec.Struct):
    path: str
    offset: Annotated[int, msgspec.Meta(ge=0)] = 0


class Overflow:
    """Its own tool reads the files, so that any model can, whatever other tools it has."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder

    def shorten(self, data: bytes) -> str:
        """If the file cannot be written, the text stays whole: too long is better than lost."""
        text = data.decode()
        try:
            self._folder = self._folder or Path(tempfile.mkdtemp(dir=_temporary_folder()))
            make_private_folder(self._folder)
            path = self._folder / f"result-{hashlib.sha256(data).hexdigest()[:16]}.txt"
            with open(path, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
                file.write(data)
        except OSError:
            return text
        notice = wording.excerpt_notice(len(text), _HEAD, _TAIL, str(path), READ_OVERFLOW.name)
        return text[:_HEAD] + notice + text[-_TAIL:]

    def has_files(self) -> bool:
        return self._folder is not None and any(self._folder.glob("result-*.txt"))

    def read(self, call: ToolCall) -> ToolResult:
        try:
            page = msgspec.json.decode(call.arguments, type=_Page)
            name = Path(page.path).name
            if self._folder is None or not name.startswith("result-"):
                raise ValueError("it is not one of this conversation's results")
            text = (self._folder / name).read_bytes().decode()
        except (OSError, ValueError, msgspec.DecodeError) as error:
            return ToolResult(call.id, wording.not_an_overflow_file(str(error)), True)
        end = min(page.offset + _PAGE, len(text))
        return ToolResult(
            call.id, text[page.offset : end] + wording.overflow_page(page.offset, end, len(text))
        )


@functools.cache
def _temporary_folder() -> str:
    folder = tempfile.mkdtemp(prefix="retinue-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder
