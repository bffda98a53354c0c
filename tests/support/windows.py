"""A scripted model with a window, which refuses what does not fit, as a server would."""

import inspect

from retinue.backends import BackendError
from retinue.protocol import Reply, Spent, ToolCall
from retinue.testing import Scripted

from support.model_wire import check_pairs

SUMMARY_COST = Spent(input_tokens=0, output_tokens=7)


def size_of(request):
    return sum(len(m.content) + sum(len(call.arguments) for call in m.tool_calls) for m in request.messages)


def text_of(request):
    return "\n".join(message.content for message in request.messages)


def news_in(request):
    """The messages that the model has not read before."""
    spoke = max((n for n, message in enumerate(request.messages) if message.role == "assistant"), default=0)
    return request.messages[spoke + 1 :]


def is_summary(request):
    return request.messages[0].content.startswith("Summarise")


def is_child(request):
    return any(tool.name == "ask_parent" for tool in request.tools)


class Windowed(Scripted):
    """`window` is in characters. `accepted` has the requests that fitted, less those for summaries."""

    def __init__(self, window, script, summary="What went before.", name="scripted"):
        super().__init__(self._turn, name=name)
        self.window, self._script, self._summary = window, script, summary
        self.accepted, self.summaries, self.refusals = [], [], 0

    async def _turn(self, request):
        check_pairs(request.messages)
        if size_of(request) > self.window:
            self.refusals += 1
            raise BackendError("too long", kind="overflow")
        if is_summary(request):
            self.summaries.append(request)
            if isinstance(self._summary, Exception):
                raise self._summary
            return Reply(self._summary, spent=SUMMARY_COST)
        self.accepted.append(request)
        turn = await value if inspect.isawaitable(value := self._script(request)) else value
        return [turn] if isinstance(turn, ToolCall) else turn
