"""Stands in for the engine in a `local:` model's process. The last message says what to do."""

import json
import os
import signal
import time
from pathlib import Path
from types import SimpleNamespace as Plain

Which = Plain(Plain=Plain)
ModelDType = Plain(BF16="BF16", F32="F32")
ChatCompletionRequest = dict


class Runner:
    def __init__(self, which, **options):
        print("a log line on stdout", flush=True)
        if target := getattr(which, "write_uqff", None):
            Path(target).write_text("quantised")
            while which.dtype in os.environ.get("STAND_IN_STALLS", ""):
                time.sleep(0.005)  # A hung engine still has a thread that polls for Python's lock.

    def max_sequence_length(self):
        return 4096

    def send_chat_completion_request(self, request):
        match request["messages"][-1]["content"]:
            case "too long":
                raise ValueError("Prompt sequence length is greater than 4096, perhaps...\n  0: backtrace")
            case "die":
                os.kill(os.getpid(), signal.SIGKILL)
            case "stall":
                yield _chunk(str(os.getpid()))
                signal.pause()
            case "call":
                yield _chunk('<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>', finish="stop")
            case "pid":
                yield _chunk(str(os.getpid()), finish="stop")
            case _:
                yield _chunk(json.dumps(request), finish="stop")


def _chunk(text, finish=None):
    choice = Plain(delta=Plain(content=text), finish_reason=finish)
    return Plain(choices=[choice], usage=finish and Plain(prompt_tokens=7, completion_tokens=3))
