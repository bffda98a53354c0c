"""A conversation's past is encoded once."""

import asyncio

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from retinue.backends.openai.chat import Messages
from retinue.backends.request import encoding
from retinue.backends.request.encoding import Encodings
from retinue.protocol import Message, ToolCall

from support.asking import HELLO, TOOLS, all_wires, ask, stored
from support.model_server import Answer, ModelServer

STEPS = ["reply", "reply", "reply", "user", "system", "blank", "edit", "rewind", "no tools"]


@all_wires
def test_a_kept_encoding_gives_the_same_request_as_a_fresh_one(wire, monkeypatch):
    monkeypatch.setattr(encoding, "_FEWEST_WORTH_KEEPING", 1)
    with (
        ModelServer(Answer("Hm", [ToolCall("same", "now")], thinking="Hm")) as server,
        asyncio.Runner() as runner,
    ):
        backend = server.backend(wire, "claude")
        forgetful = backend.with_model("claude")

        @settings(max_examples=20)
        @given(st.lists(st.sampled_from(STEPS), min_size=8, max_size=16))
        def check(steps):
            messages = [Message("system", "Be brief."), HELLO]
            for step in steps:
                tools = () if step == "no tools" else TOOLS
                forgetful._encodings = Encodings()
                runner.run(ask(forgetful, *messages, tools=tools))
                reply = runner.run(ask(backend, *messages, tools=tools))
                assert server.requests[-1].body == server.requests[-2].body
                if step in ("user", "system"):
                    messages.append(Message(step, "More"))
                elif step == "blank":
                    messages.append(Message("assistant", " "))
                elif step == "edit":
                    messages[1] = Message("user", messages[1].content + "!")
                elif step == "rewind":
                    del messages[2:]
                else:
                    messages += stored(reply)

        check()


class Counting(Messages):
    written = 0

    def __init__(self):
        super().__init__("", "", "")

    def items(self, messages):
        Counting.written += len(messages)
        return super().items(messages)


def conversation(length):
    return [Message(("user", "assistant")[n % 2], "x" * 1000) for n in range(length)]


def written_for(encodings, messages):
    Counting.written = 0
    with encodings.of(messages, None, Counting) as encoded:
        encoded.writer.items(encoded.recent)
    return Counting.written


def test_a_turn_writes_only_its_last_messages():
    encodings, messages = Encodings(), conversation(503)
    assert written_for(encodings, messages[:501]) == 501
    assert written_for(encodings, messages) <= 5


@pytest.mark.parametrize(("limit", "value"), [("KEPT_BYTES", 200_000), ("KEPT_SECONDS", 0)])
def test_old_conversations_are_forgotten(limit, value, monkeypatch):
    encodings, first = Encodings(), conversation(101)
    written_for(encodings, first)
    monkeypatch.setattr(encoding, limit, value)
    written_for(encodings, conversation(101))
    assert written_for(encodings, first) == 101
