"""Keeping a tree up to date from a run's events."""

import time
from collections import Counter
from collections.abc import Callable

from retinue import protocol as p
from retinue.display import text
from retinue.display.tree import DELEGATING_TOOLS, ROOT, Node, Span
from retinue.protocol.names import ASK_PARENT


class Follower:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.root = Node(ROOT, state="working", spans=[Span(clock())])
        self.clock = clock
        self.suspending = False  # from then on, whoever is stopped can go on later
        self._calls: dict[Node, dict[str, p.ToolStarted]] = {}
        self._failures: dict[Node, str] = {}
        self._backlogs: dict[Node, p.Backlog] = {}

    @property
    def unseen(self) -> Counter[str]:
        """Counts the agents with no events: those that a `map` has yet to start, or finished earlier."""
        backlogs = self._backlogs.items()
        waiting = sum(each.waiting for node, each in backlogs if node.running)
        return +Counter(queued=waiting, done=sum(each.reused for _, each in backlogs))

    def take(self, event: p.AnyEvent) -> tuple[Node, p.AnyEvent]:
        """Gives the agent that the event is about, and the event without its wrappers."""
        node = self.root
        while isinstance(event, p.Subagent):
            node, event = self._child(node, event), event.inner
        match event:
            case p.Token():
                self._do(node, "writing")
            case p.RunStarted():
                self._begin(node)
            case p.RequestStarted():
                self._do(node, self._failures.get(node, "thinking"))
            case p.RequestEnded(error=None):
                self._failures.pop(node, None)
            case p.RequestEnded(error=error):
                self._failures[node] = f"retrying: {error}"
                self._do(node, self._failures[node])
            case p.Usage():
                node.charge(event.spent)
            case p.ToolStarted():
                self._calls.setdefault(node, {})[event.call_id] = event
                self._show_calls(node)
            case p.ToolEnded():
                self._calls.get(node, {}).pop(event.call_id, None)
                self._show_calls(node)
            case p.StateChanged() if node.state in ("working", "waiting"):
                self._show_calls(node)
                if event.state == "waiting":
                    node.state = "waiting"
                    node.activity = self._awaited(node)
            case p.AgentChanged():
                node = self._child(node, event)
                self._change(node, event)
            case p.Backlog():
                self._backlogs[node] = event
            case p.RunEnded():
                self.suspending = self.suspending or event.reason == "suspended"
                self._end(node, event.outcome)
                node.state = "wedged" if node.state == "wedged" else "draining"
                node.activity = (event.detail or event.reason or "") if event.outcome == "failed" else ""
        return node, event

    def finish(self) -> None:
        """Ends every row once the root has drained, since its stream closed before the last stops."""
        for node in self.root.walk():
            if node.running:
                self._end(node, "cancelled")
            if node.state != "wedged":
                node.state = "done"

    def _child(self, parent: Node, event: p.Subagent | p.AgentChanged) -> Node:
        node = parent.child(event.agent_id)
        node.label = node.label or event.label or ""
        if not (node.spans or (isinstance(event, p.AgentChanged) and event.state == "queued")):
            self._begin(node)
        return node

    def _begin(self, node: Node) -> None:
        if not node.running:
            node.spans.append(Span(self.clock()))
        node.state, node.outcome, node.activity = "working", None, ""

    def _end(self, node: Node, outcome: str) -> None:
        if node.running:
            node.spans[-1].end, node.activity = self.clock(), ""
        node.outcome = "suspended" if self.suspending and outcome == "cancelled" else outcome
        self._calls.pop(node, None)
        self._failures.pop(node, None)

    def _change(self, node: Node, event: p.AgentChanged) -> None:
        if event.state in ("starting", "working"):
            self._begin(node)
        elif event.state == "asking":
            node.activity = event.text or ""
        elif outcome := event.outcome or node.outcome:
            self._end(node, outcome)
        node.state = event.state

    def _awaited(self, node: Node) -> str:
        """Says what an agent waits for: in a call an answer, and outside one its model or its bus."""
        calls = self._calls.get(node, {}).values()
        if any(call.name == ASK_PARENT for call in calls):
            return "for its parent"
        if calls:
            return f"for you: {node.activity}"
        return f"for its model, and {self._failures[node]}" if node in self._failures else "for its agents"

    def _do(self, node: Node, activity: str) -> None:
        if node.state in ("working", "waiting"):
            node.state, node.activity = "working", activity

    def _show_calls(self, node: Node) -> None:
        calls = self._calls.get(node)
        if not calls:
            self._do(node, "")
            return
        call = next(reversed(calls.values()))
        more = f" (+{len(calls) - 1} more)" if len(calls) > 1 else ""
        self._do(node, text.call_summary(call.name, call.arguments) + more)
        if node.state == "working" and any(each.name in DELEGATING_TOOLS for each in calls.values()):
            node.state, node.activity = "waiting", "for its agents"
