"""Matches a regular expression against files, as a process of its own.

`re` can neither be interrupted nor made to give up the interpreter's lock, so one bad pattern on a thread
would freeze every run. This script uses the standard library only. It reads a JSON request from stdin and
writes JSON lines of [kind, file index, line number, text, column]; column is 0 unless the line was cut.
"""

import io
import json
import os
import re
import signal
import sys
from collections import deque
from collections.abc import Iterator

_SHOWN_CHARACTERS = 400
_SNIFFED_BYTES = 8192
# With no anchor or repetition, a pattern that is nowhere in a file's whole text is in none of its lines.
_PLAIN = re.compile(r"(?:[^\\^$*+?{]|\\[^AZzB])*")

Row = tuple[str, int, str, int]  # a kind, a line's number and text, and where its match begins


def _cut(line: str, focus: int) -> tuple[str, int]:
    if len(line) <= _SHOWN_CHARACTERS:
        return line, 0
    start = max(0, focus - _SHOWN_CHARACTERS // 4)
    return line[start : start + _SHOWN_CHARACTERS], start + 1


def _whole_text(raw: io.BufferedReader) -> str:
    return raw.read().decode("utf-8-sig", "replace")


def _search(path: str, pattern: re.Pattern[str], context: int, largest: int) -> Iterator[Row]:
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as raw:
            if b"\0" in raw.read(_SNIFFED_BYTES):
                return
            if raw.seek(0, os.SEEK_END) > largest:
                yield "skipped", 0, "", 0
                return
            raw.seek(0)
            if _PLAIN.fullmatch(pattern.pattern) and not pattern.search(_whole_text(raw)):
                return
            raw.seek(0)
            before: deque[tuple[int, str]] = deque(maxlen=context)
            shown_until = 0
            for number, line in enumerate(io.TextIOWrapper(raw, "utf-8-sig", "replace"), 1):
                line = line.removesuffix("\n")
                if match := pattern.search(line):
                    while before:
                        yield "context", *before.popleft(), 0
                    yield "match", number, line, match.start()
                    shown_until = number + context
                elif number <= shown_until:
                    yield "context", number, line, 0
                elif context:
                    before.append((number, line))
    except OSError:
        yield "skipped", 0, "", 0


def main() -> None:
    request = json.load(sys.stdin)
    signal.alarm(request["seconds"])  # ends this process even if its parent was killed
    try:
        pattern = re.compile(request["pattern"], re.IGNORECASE if request["ignore_case"] else 0)
    except (re.error, RecursionError, OverflowError) as error:
        print(json.dumps(["invalid", 0, 0, str(error), 0]))
        return
    to_skip, wanted, room = request["offset"], request["rows"], request["room"]
    for index, path in enumerate(request["files"]):
        for kind, number, line, focus in _search(path, pattern, request["context"], request["largest"]):
            if kind != "skipped" and to_skip:
                to_skip -= 1
            else:
                line = "" if request["files_only"] else line
                text, column = (line, 0) if request["whole_lines"] else _cut(line, focus)
                if (room := room - len(text)) < 0:
                    print(json.dumps(["too-much", 0, 0, "", 0]))
                    return
                print(json.dumps([kind, index, number, text, column]), flush=True)
                wanted -= kind != "skipped"
                if not wanted:
                    return
            if request["files_only"]:
                break


if __name__ == "__main__":
    main()
