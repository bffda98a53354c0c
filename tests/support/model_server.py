"""A loopback model server that speaks chat completions, the Responses API and Anthropic's messages.

    def handler(seen):                       # or `async def`; it runs on the server's own event loop
        if seen.last.role == "tool":
            return f"It said: {seen.last.content}"
        return [ToolCall("call_1", "read_file", '{"path": "a"}')]

    with ModelServer(handler) as server:
        backend = server.backend("openai")   # or "responses", or "anthropic"
        subprocess.run([...], env={**os.environ, **server.env})
    assert not server.rejected

The handler gets a `Seen` and returns one of:

    "text"                    streamed a word at a time
    [ToolCall, ...]           tool calls; an empty id gets a unique one
    Answer(...)               both, with thinking, usage, a delay, or the output cap
    Failure(429, headers={})  an error status, in the wire's own shape
    Stall("text")             some text, then silence until the client hangs up
    CutOff("text")            some text, then the connection drops
    Raw([...])                exactly these events, for a server's quirks

In place of a handler, give one such value for every request, or `in_turn(first, second, ...)`. An
`async` handler is cancelled when its client hangs up. A sync one must not block. An exception in a
handler answers 500 and is raised again when the `with` block ends.

A conversation that the real provider would refuse gets 400 and never reaches the handler; the reasons
are in `rejected`. The server also records `requests`, how many are `active`, the `peak` of that, and
the `connections` it has accepted. `wait_for(predicate)` blocks until those satisfy a predicate, and
`await until(predicate)` does so from a coroutine. Connections are kept alive; hundreds are fine.
"""

import asyncio
import inspect
import json
import threading
from dataclasses import dataclass, field
from functools import partial

from retinue.protocol import Message

from support.model_wire import WIRES, Answer, Malformed

__all__ = ["Answer", "CutOff", "Failure", "ModelServer", "Raw", "Seen", "Stall", "in_turn"]

PATHS = {
    "/chat/completions": "openai",
    "/responses": "responses",
    "/v1/messages": "anthropic",
    ":streamRawPredict": "vertex",
    "/invoke-with-response-stream": "bedrock",
}
STREAM_HEAD = b"HTTP/1.1 %d OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"


@dataclass
class Seen:
    """One request. `messages` reads the same on every wire; `body` is the JSON as it was sent."""

    wire: str
    model: str
    messages: list[Message]
    tools: list[str]
    body: dict
    headers: dict[str, str]
    path: str = ""

    @property
    def last(self):
        return self.messages[-1]

    @property
    def system(self):
        return "".join(message.content for message in self.messages if message.role == "system")

    @property
    def prompt(self):
        """The first user message."""
        return next(message.content for message in self.messages if message.role == "user")

    @property
    def results(self):
        return [message.content for message in self.messages if message.role == "tool"]


@dataclass
class Failure:
    """`body`, JSON or bytes, replaces the usual error object."""

    status: int
    message: str = "the test server refused"
    code: str | None = None
    headers: dict[str, str] = field(default_factory=dict)
    body: object = None


@dataclass
class Stall:
    text: str = ""


@dataclass
class CutOff:
    """With `clean`, the HTTP body ends properly, and only the finish signal is missing."""

    text: str = ""
    clean: bool = False


@dataclass
class Raw:
    """Each event is a dict, or bytes that are sent as they are.

    Then the body ends, or stays open (`stall`), or breaks off (`drop`), or `repeat` is sent for ever.
    """

    events: list
    stall: bool = False
    drop: bool = False
    repeat: dict | bytes = b""
    status: int = 200


def in_turn(*replies):
    """A handler that gives each reply once, and then the last for ever."""
    waiting = list(replies)
    return lambda seen: waiting.pop(0) if len(waiting) > 1 else waiting[0]


class ModelServer:
    def __init__(self, handler="Hello there.", *, record=True):
        """Without `record`, `requests` stays empty and only `count` grows, as suits a benchmark."""
        self.handler = handler
        self.requests = []
        self.rejected = []
        self.count = self.active = self.peak = self.connections = 0
        self._record = record
        self._errors = []
        self._open = set()
        self._changed = threading.Condition()

    def __enter__(self):
        started = threading.Event()
        self._thread = threading.Thread(target=lambda: asyncio.run(self._serve(started)), daemon=True)
        self._thread.start()
        assert started.wait(30), "the model server did not start"
        return self

    def __exit__(self, *exception):
        self._loop.call_soon_threadsafe(self._stop.set)
        self._thread.join()
        if self._errors:
            raise self._errors[0]

    @property
    def open_connections(self):
        return len(self._open)

    def base_url(self, wire):
        return self.url if wire == "anthropic" else f"{self.url}/v1"

    @property
    def env(self):
        """The variables that point both SDKs here."""
        return {
            "OPENAI_BASE_URL": self.base_url("openai"),
            "OPENAI_API_KEY": "test-key",
            "ANTHROPIC_BASE_URL": self.base_url("anthropic"),
            "ANTHROPIC_API_KEY": "test-key",
        }

    def backend(self, wire="openai", model="test-model", **options):
        from retinue.backends import Anthropic, OpenAI

        kind = {"openai": OpenAI, "responses": partial(OpenAI, api="responses"), "anthropic": Anthropic}[wire]
        return kind(model, **{"base_url": self.base_url(wire), "api_key": "test-key", **options})

    def wait_for(self, predicate, timeout=30):
        with self._changed:
            assert self._changed.wait_for(predicate, timeout), "the model server waited in vain"

    async def until(self, predicate, timeout=30):
        await asyncio.to_thread(self.wait_for, predicate, timeout)

    async def _serve(self, started):
        self._loop, self._stop = asyncio.get_running_loop(), asyncio.Event()
        listener = await self._loop.create_server(lambda: _Connection(self), "127.0.0.1", 0, backlog=4096)
        self.url = f"http://127.0.0.1:{listener.sockets[0].getsockname()[1]}"
        started.set()
        await self._stop.wait()
        listener.close()
        for transport in list(self._open):
            transport.abort()
        await asyncio.sleep(0)  # An aborted transport closes its socket on the next turn.

    async def _answer(self, transport, path, headers, payload):
        name = next((name for end, name in PATHS.items() if path.partition("?")[0].endswith(end)), None)
        if name is None:
            return _refuse(transport, WIRES["openai"], Failure(404, f"no route {path}"))
        wire = WIRES[name]
        try:
            body = json.loads(payload)
            json.dumps(body, ensure_ascii=False, allow_nan=False).encode()  # No lone surrogate, no NaN.
            seen = Seen(name, body.get("model", ""), *wire.read(body), body, headers, path)
        except (Malformed, ValueError, KeyError, TypeError) as error:
            self.rejected.append(repr(error))
            return _refuse(transport, wire, Failure(400, f"malformed request: {error!r}"))
        with self._changed:
            if self._record:
                self.requests.append(seen)
            self.count += 1
            self.active += 1
            self.peak = max(self.peak, self.active)
            self._changed.notify_all()
        try:
            reply = self.handler(seen) if callable(self.handler) else self.handler
            await _send(transport, wire, await reply if inspect.isawaitable(reply) else reply)
        except Exception as error:
            self._errors.append(error)
            _refuse(transport, wire, Failure(500, f"the handler raised {error!r}"))
        finally:
            with self._changed:
                self.active -= 1
                self._changed.notify_all()
        return None


class _Connection(asyncio.Protocol):
    def __init__(self, server):
        self.server, self.buffer, self.task = server, bytearray(), None

    def connection_made(self, transport):
        self.transport = transport
        self.server.connections += 1
        self.server._open.add(transport)

    def connection_lost(self, error):
        with self.server._changed:
            self.server._open.discard(self.transport)
            self.server._changed.notify_all()
        if self.task:
            self.task.cancel()

    def data_received(self, data):
        self.buffer += data
        if (end := self.buffer.find(b"\r\n\r\n")) < 0:
            return
        first, *lines = self.buffer[:end].decode("latin-1").split("\r\n")
        headers = {name.lower(): value.strip() for name, _, value in (x.partition(":") for x in lines)}
        size = end + 4 + int(headers.get("content-length", 0))
        if len(self.buffer) >= size:
            payload = bytes(self.buffer[end + 4 : size])
            del self.buffer[:size]
            self.task = asyncio.create_task(
                self.server._answer(self.transport, first.split()[1], headers, payload)
            )


async def _send(transport, wire, reply):
    if isinstance(reply, Failure):
        _refuse(transport, wire, reply)
        return
    if isinstance(reply, str):
        reply = Answer(reply)
    elif isinstance(reply, list | tuple):
        reply = Answer(calls=reply)
    if isinstance(reply, Answer):
        if reply.delay:
            await asyncio.sleep(reply.delay)
        events = wire.events(reply, finish=True)
    else:
        events = reply.events if isinstance(reply, Raw) else wire.events(Answer(reply.text), finish=False)
    raw = reply if isinstance(reply, Raw) else Raw(events, isinstance(reply, Stall))
    data = STREAM_HEAD % raw.status + b"".join(_chunk(wire, event) for event in events)
    if raw.stall:
        transport.write(data)
        await asyncio.Event().wait()
    elif raw.repeat:
        transport.write(data)
        while not transport.is_closing():
            if not transport.get_write_buffer_size():
                transport.write(_chunk(wire, raw.repeat))
            await asyncio.sleep(0.001)
    elif raw.drop or (isinstance(reply, CutOff) and not reply.clean):
        transport.write(data)
        transport.close()
    else:
        transport.write(data + b"0\r\n\r\n")


def _chunk(wire, event):
    frame = event if isinstance(event, bytes) else wire.frame(event)
    return b"%x\r\n%b\r\n" % (len(frame), frame)


def _refuse(transport, wire, failure):
    body = wire.error(failure.status, failure.message, failure.code) if failure.body is None else failure.body
    payload = body if isinstance(body, bytes) else json.dumps(body).encode()
    headers = {"content-type": "application/json", "content-length": len(payload), **failure.headers}
    head = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    transport.write(f"HTTP/1.1 {failure.status} Refused\r\n{head}\r\n".encode() + payload)
