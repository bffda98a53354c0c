"""An AG-UI client in a few lines, which calls an ASGI application directly and so works in virtual time."""

import asyncio
import contextlib
import itertools
import json
import socket
import subprocess
import sys
import threading
from pathlib import Path

import httpx

from retinue.integrations import asgi


def by_header(request):
    user = request.headers.get("x-user")
    return asgi.OPERATOR if user == "operator" else user


def web(host, **options):
    return asgi.app(host, authenticate=by_header, **options)


def http(app, user):
    headers = {"x-user": user} if user else {}
    return httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://desk", headers=headers)


class FrontEnd:
    """It keeps `messages` as the standard client does, and all the `events` of its last run."""

    def __init__(self, user="ada", thread="t"):
        self.user, self.thread, self.messages, self.events, self.interrupts = user, thread, {}, [], []
        self._numbers = itertools.count(1)

    def write(self, content):
        id = f"typed-{next(self._numbers)}"
        self.messages[id] = {"id": id, "role": "user", "content": content}
        return self

    def body(self, *payloads):
        """Each payload answers the interrupt in its place."""
        pairs = zip(self.interrupts, payloads, strict=False)
        resume = [
            {"interruptId": each["id"], "status": "resolved", "payload": given} for each, given in pairs
        ]
        return {
            "threadId": self.thread,
            "runId": "r",
            "messages": [*self.messages.values()],
            "resume": resume,
        }

    async def run(self, app, *payloads, leave=lambda events: False, stall=None):
        """It goes away once `leave` says so, and takes nothing in until the event `stall` is set."""
        self.events, gone = [], asyncio.Event()
        unsent = [{"type": "http.request", "body": json.dumps(self.body(*payloads)).encode()}]

        async def receive():
            if not unsent:
                await gone.wait()
            return unsent.pop() if unsent else {"type": "http.disconnect"}

        async def send(message):
            assert message.get("status", 200) == 200
            if stall:
                await stall.wait()
            for line in message.get("body", b"").splitlines():
                if not gone.is_set() and self.take(line) and leave(self.events):
                    gone.set()

        headers = [(b"x-user", self.user.encode()), (b"content-type", b"application/json")]
        request = {
            "type": "http",
            "method": "POST",
            "path": "/agent",
            "query_string": b"",
            "headers": headers,
        }
        await app(request, receive, send)
        return self.events[-1]

    def post(self, url, *payloads):
        """As `run`, over HTTP."""
        self.events, headers = [], {"x-user": self.user}
        how = {"json": self.body(*payloads), "headers": headers, "timeout": 60, "trust_env": False}
        with httpx.stream("POST", f"{url}/agent", **how) as response:
            assert response.status_code == 200, response.read()
            for line in response.iter_lines():
                self.take(line.encode())
        return self.events[-1]

    def take(self, line):
        if not line.startswith(b"data: "):
            return None
        self.events.append(event := json.loads(line[6:]))
        whose = {name: event[name] for name in ("subagentRunId", "metadata") if name in event}
        match event["type"]:
            case "MESSAGES_SNAPSHOT":
                self.messages = {each["id"]: each for each in json.loads(line[6:])["messages"]}
            case "TEXT_MESSAGE_START":
                self._message(event["messageId"], event["role"], whose).setdefault("content", "")
            case "TEXT_MESSAGE_CONTENT":
                self.messages[event["messageId"]]["content"] += event["delta"]
            case "TOOL_CALL_START":
                self._function = {"name": event["toolCallName"], "arguments": ""}
                call = {"id": event["toolCallId"], "type": "function", "function": self._function}
                self._message(event["parentMessageId"], "assistant", whose).setdefault(
                    "toolCalls", []
                ).append(call)
            case "TOOL_CALL_ARGS":
                self._function["arguments"] += event["delta"]
            case "TOOL_CALL_RESULT":
                assert event["messageId"] not in self.messages
                self._message(event["messageId"], "tool", whose).update(
                    content=event["content"], toolCallId=event["toolCallId"]
                )
            case "RUN_FINISHED":
                self.interrupts = event.get("outcome", {}).get("interrupts", [])
        return event

    def _message(self, id, role, whose):
        return self.messages.setdefault(id, {"id": id, "role": role, **whose})

    def of_type(self, kind):
        return [event for event in self.events if event["type"] == kind]

    def said(self, role):
        return [
            each["content"] for each in self.messages.values() if each["role"] == role and "content" in each
        ]


@contextlib.contextmanager
def serving(*command, **options):
    """A Python program that takes a port as its last argument, once uvicorn listens there."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = {"stderr": subprocess.PIPE, "text": True, "cwd": Path(__file__).parents[1]} | options
    with subprocess.Popen([sys.executable, *command, str(port)], **options) as process:
        try:
            assert any("Uvicorn running" in line for line in process.stderr)
            threading.Thread(target=sys.stderr.writelines, args=[process.stderr], daemon=True).start()
            process.url = f"http://127.0.0.1:{port}"
            yield process
        finally:
            process.kill()
