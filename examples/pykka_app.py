"""A thread-based pykka application, whose own actor starts runs, receives their events and never blocks.

The model is a script, so no key is needed. For a real one, give `Host` a spec such as "anthropic:sonnet".
"""

import json
import queue
import tempfile
from dataclasses import dataclass

import pykka

from retinue import Catalog, Host, Run
from retinue.protocol import AgentChanged, Request, RunEnded, ToolCall
from retinue.testing import Scripted


@dataclass(frozen=True)
class Submit:
    prompt: str


class Desk(pykka.ThreadingActor):
    """A run's events come to its mailbox like any other message, so it waits for nothing."""

    def __init__(self, host: Host, answers: queue.SimpleQueue[str]) -> None:
        super().__init__()
        self.host, self.answers = host, answers
        self.open: dict[str, tuple[str, Run]] = {}

    def on_receive(self, message: object) -> None:
        match message:
            case Submit(prompt):
                run = self.host.run(prompt)
                self.open[run.id] = (prompt, run)
                run.subscribe(self.actor_ref.tell)
            case AgentChanged(state="working"):
                print(f"{self.open[message.run_id][0]} {message.agent_id} is at work")
            case RunEnded():
                prompt, _ = self.open.pop(message.run_id)
                self.answers.put(f"{prompt} {message.outcome}: {message.text}")

    def on_stop(self) -> None:
        for _, run in self.open.values():
            run.cancel()


async def reply(request: Request) -> str | list[ToolCall]:
    last = request.messages[-1]
    if any(tool.name == "ask_parent" for tool in request.tools):  # only a child has that tool
        return "It looks fine."
    if last.role == "tool":
        return last.content.splitlines()[0]
    return [ToolCall("", "agent", json.dumps({"description": "Review", "prompt": last.content}))]


def main() -> None:
    prompts = [f"Review {part}." for part in ("billing", "search", "login")]
    answers: queue.SimpleQueue[str] = queue.SimpleQueue()
    # Plain `with` gives the host an event loop on a thread of its own.
    with tempfile.TemporaryDirectory() as root, Host(Scripted(reply), root=root, catalog=Catalog([])) as host:
        desk = Desk.start(host, answers)
        try:
            for prompt in prompts:
                desk.tell(Submit(prompt))
            finished = [answers.get(timeout=30) for _ in prompts]
        finally:
            desk.stop()
    print(*sorted(finished), sep="\n")


if __name__ == "__main__":
    main()
