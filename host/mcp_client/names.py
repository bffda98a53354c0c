"""`mcp__server__tool`, within what model providers accept: 64 ASCII letters, digits, `_` and `-`."""

import re
import zlib
from collections.abc import Iterable

LONGEST = 64
LONGEST_SERVER = 40


def prefix_of(server: str) -> str:
    # With `__` inside a server's name, the rule `mcp__a__*` would also cover the server `a__b`.
    name = re.sub(r"[^A-Za-z0-9-]+", "_", server).strip("_")
    if not 0 < len(name) <= LONGEST_SERVER:
        raise ValueError(f"its name must have 1 to {LONGEST_SERVER} ASCII letters, digits, '_' or '-'")
    return f"mcp__{name}__"


def public_names(prefix: str, tools: Iterable[str]) -> dict[str, str]:
    """Maps the server's own names to ours. A name that needs no change is never changed."""
    names = {tool: prefix + re.sub(r"[^A-Za-z0-9_-]", "_", tool) for tool in tools}
    taken: set[str] = set()
    for tool in sorted(names, key=lambda tool: (names[tool] != prefix + tool, tool)):
        name, checksum = names[tool], zlib.crc32(ascii(tool).encode())
        while len(name) > LONGEST or name in taken:
            name, checksum = f"{names[tool][: LONGEST - 9]}_{checksum:08x}", (checksum + 1) % 2**32
        names[tool] = name
        taken.add(name)
    return names
