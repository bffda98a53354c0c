"""`retinue chat` on a pseudo-terminal."""

import asyncio
import termios
import threading

import pyte
import pytest

from support.command import MODEL, Terminal, call
from support.model_media import png
from support.model_server import ModelServer, Stall
from support.tool_calls import put

pytestmark = pytest.mark.sweep
THEN_IDLE = r".*\n.*15 tokens\s+>\Z"


def said(seen):
    return [message.content for message in seen.messages if message.role == "user"]


class Window(Terminal):
    """The line editor sends only what has changed, so this matches what a terminal would show."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        termios.tcsetwinsize(self._slave, (90, 120))
        self._screen, self._fed = pyte.Screen(120, 90), 0
        self._stream = pyte.ByteStream(self._screen)

    @property
    def text(self):
        self._stream.feed(self._data[self._fed :])
        self._fed, rows = len(self._data), self._screen.buffer
        lines = ("".join(rows[y][x].data for x in range(max(rows[y], default=0) + 1)) for y in range(90))
        return "\n".join(line.rstrip() for line in lines).rstrip()

    def expect(self, pattern):
        self._seen = 0
        return super().expect(pattern)

    def tell(self, line, then):
        self.type(f"{line}\r")
        self.expect(then)


def test_follow_ups_stream_in_and_can_be_taken_back_or_summarised(tmp_path):
    def model(seen):
        if seen.last.content == "Stall":
            return Stall("The first words \x1b[2J")
        return "Counting." if seen.system.startswith("Summarise") else f"Heard <{'|'.join(said(seen))}>"

    put(tmp_path, {".claude/commands/say.md": "$ARGUMENTS!"})
    with ModelServer(model) as server, Window("chat", "One", *MODEL, server=server, cwd=tmp_path) as chat:
        chat.expect(r"Heard <One>" + THEN_IDLE)
        chat.tell("/say Two", r"Heard <One\|Two!>" + THEN_IDLE)
        assert "working" not in chat.text  # nothing is left of the live tree
        chat.tell("Stall", r"The first words \\x1b\[2J")
        chat.tell("/rewind", "Wait for the run to end")
        chat.type("half a line\x03\x03")
        chat.expect(r"Stopped\.")
        chat.tell("/rewind 2", "Took back 2 prompts")
        chat.tell("Three\x1b\rlines", r"Heard <One\|Three\s+lines>" + THEN_IDLE)
        chat.tell("/rewind x", "takes back your last N prompts")
        chat.tell("/compact", r"shortened its conversation" + THEN_IDLE)
        assert chat.text.count("Heard <One|Three") == 1
        chat.tell("Four", r"Four>" + THEN_IDLE)
        chat.type("\x04")
        assert chat.wait() == 0 and chat.echoes

    assert "Counting." in said(server.requests[-1])[0]
    assert "To go on: retinue chat --continue" in chat.text and "Traceback" not in chat.text


@pytest.mark.guarantee("durable.suspend")
def test_the_person_steers_and_stops_agents_and_leaves_the_rest_for_later(tmp_path):
    is_later = threading.Event()

    def model(seen):
        if seen.prompt != "Go":
            return f"{seen.prompt} is done." if is_later.is_set() else Stall()
        if not seen.results:
            return [call("agent", description=f"Job {name}", prompt=name) for name in "AB"]
        heard = "\n".join(message.content for message in seen.messages)
        return "Both have ended." if "B is done." in heard else "Noted: I will."

    with ModelServer(model) as server:
        with Window("chat", "Go", *MODEL, server=server, cwd=tmp_path) as chat:
            chat.expect(r"general-purpose-2 +working")
            server.wait_for(lambda: server.count == 3)
            chat.tell("/agents", r"general-purpose-1  Job A\s+general-purpose-2  Job B")
            chat.tell("Be brief", "Noted: ")
            assert "Be brief" in said(server.requests[-1])[-1]
            chat.tell("/stop nobody", "nobody is not running")
            chat.tell("/stop general-purpose-1", r"general-purpose-1 +cancelled")
            chat.tell("/exit", r"general-purpose-2 +suspended")
            assert chat.wait() == 0
        is_later.set()
        with Window("chat", "--continue", server=server, cwd=tmp_path) as chat:
            chat.expect(r"The last run is unfinished.*\s+>")
            chat.tell("/resume", "Both have ended.")

    assert [seen.prompt for seen in server.requests].count("A") == 1 and not server.rejected


def test_going_on_after_ctrl_c_tells_the_model_that_its_background_agent_was_stopped(tmp_path):
    def model(seen):
        if seen.prompt != "Go":
            return Stall()
        if not seen.results:
            return [call("agent", description="Job", prompt="A", run_in_background=True)]
        return "It is under way." if seen.last.role == "tool" else f"I read: {seen.last.content[-200:]}"

    with ModelServer(model) as server, Window("chat", "Go", *MODEL, server=server, cwd=tmp_path) as chat:
        chat.expect("It is under way")
        chat.type("\x03")
        chat.expect(r"general-purpose-1 +cancelled[\s\S]*Stopped")
        chat.tell("/resume", r"I read: [\s\S]*(cancelled|stopped)")
        assert chat.text.count("It is under way") == 1


def test_a_question_waits_for_the_line_that_is_being_typed(tmp_path):
    is_typing = threading.Event()

    async def model(seen):
        if not seen.results:
            await asyncio.to_thread(is_typing.wait, 50)
            return [call("bash", command="touch ran")]
        return [call("ask_user", question="How often?")] if len(seen.results) == 1 else "Thanks."

    with ModelServer(model) as server, Window("chat", "Go", *MODEL, server=server, cwd=tmp_path) as chat:
        chat.expect(r"main +working")
        chat.type("yes")
        chat.expect("> yes")
        is_typing.set()
        chat.expect("A question waits")
        chat.type("\x03")
        chat.expect(r"Allow main to use bash\?")
        chat.tell("/agents", "No agent is running")
        chat.tell("no, it is Friday", r"How often\?[\s\S]*Your answer")
        chat.tell("daily", "Thanks.")

    refusal, answer = server.requests[-1].results
    assert "it is Friday" in refusal and "daily" in answer and not (tmp_path / "ran").exists()


def test_an_attached_picture_goes_with_the_first_message_only(tmp_path):
    def model(seen):
        return f"{seen.last.content.split()[0]} has {len(seen.last.attachments)}"

    (tmp_path / "shot.png").write_bytes(png())
    arguments = ("chat", "One", "--attach", "shot.png", *MODEL)
    with ModelServer(model) as server, Window(*arguments, server=server, cwd=tmp_path) as chat:
        chat.expect("One has 1" + THEN_IDLE)
        chat.tell("Two", "Two has 0")
