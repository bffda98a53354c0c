"""An MCP server with the habits of early ones: it exits on an unknown request, logs to stdout, reads nothing
during a call, and starts a helper that it never stops.

`reply` returns its arguments as the result, or else both processes' ids. `block` writes the ids to `path`.
"""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

ANY = {"type": "object"}
TOOLS = [
    {"name": "reply", "inputSchema": ANY},
    {"name": "shapeless", "inputSchema": {}},
    {"name": "queued", "inputSchema": ANY, "execution": {"taskSupport": "required"}},
    {"name": "block", "inputSchema": ANY, "execution": {"taskSupport": "optional"}},
]
HELLO = {
    "protocolVersion": "2025-11-25",
    "capabilities": {"tools": {}},
    "serverInfo": {"name": "early", "version": "1"},
    "instructions": "Search before you file.",
}

signal.signal(signal.SIGTERM, signal.SIG_IGN)
family = json.dumps([os.getpid(), subprocess.Popen(["sleep", "50"], stdin=subprocess.DEVNULL).pid])
print("Starting up", flush=True)
for line in sys.stdin:
    request = json.loads(line)
    if "id" not in request:
        continue
    match request["method"], request.get("params"):
        case "initialize", _:
            result = HELLO
        case "tools/list", _:
            result = {"tools": TOOLS}
        case "tools/call", {"name": "block", "arguments": {"path": path}}:
            Path(path).write_text(family)
            time.sleep(50)
        case "tools/call", params:
            result = params.get("arguments") or {"content": [{"type": "text", "text": family}]}
        case _:
            sys.exit("unknown request")
    print(json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}), flush=True)
