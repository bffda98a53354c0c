"""The process that holds a `local:` model. It reads a request on each line, and answers in lines of JSON.

`python -m retinue.backends.local.worker MODEL QUANTIZATION READ_AS`. It ends when its input does.
"""

import ctypes
import json
import os
import signal
import sys
from collections.abc import Callable
from typing import Any

Send = Callable[..., None]
_PR_SET_PDEATHSIG = 1


def main(model: str, quantization: str, read_as: str) -> None:
    if sys.platform == "linux":  # A busy engine reads no input, and would outlive a parent that was killed.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    channel = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # The engine logs to stdout.

    def send(**event: Any) -> None:
        print(json.dumps(event), file=channel, flush=True)

    try:
        from retinue.backends.local.weights import load

        runner = load(model, quantization, read_as, lambda stage: send(stage=stage))
    except Exception as error:
        send(error=_first_line(error))
        return
    send(done=True, window=runner.max_sequence_length())
    for line in sys.stdin:
        try:
            _answer(runner, json.loads(line), send)
        except (ValueError, TypeError) as error:
            send(error=_first_line(error))


def _answer(runner: Any, fields: dict[str, Any], send: Send) -> None:
    import mistralrs

    request = mistralrs.ChatCompletionRequest(model="default", stream=True, **fields)
    ending: dict[str, Any] = {}
    for chunk in runner.send_chat_completion_request(request):
        (choice,) = chunk.choices
        send(text=choice.delta.content or "")
        if choice.finish_reason:
            ending["finish_reason"] = choice.finish_reason
        if chunk.usage:
            ending |= {
                "input_tokens": chunk.usage.prompt_tokens,
                "output_tokens": chunk.usage.completion_tokens,
            }
    send(done=True, **ending)


def _first_line(error: Exception) -> str:
    """Gives an error's message without the backtrace that the engine puts after it."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


if __name__ == "__main__":
    main(*sys.argv[1:])
