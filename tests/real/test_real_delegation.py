"""The real model delegates. It writes a valid call only some of the time, so it gets several tries."""

import json

import pytest

from retinue import AgentLoop, AgentType, Child, Subagents, System, Tools
from retinue.backends import BackendError
from retinue.protocol import Message, ToolCall

from support.model_wire import check_pairs

pytestmark = pytest.mark.timeout(900)

COUNTRIES = ["Spain", "Japan", "Egypt", "Canada", "Kenya", "Peru", "Norway", "India"]


def question(country):
    return f"What is the capital of {country}?"


def example(country, capital):
    arguments = json.dumps({"agent-type": "helper", "prompt": question(country)})
    return [
        Message("user", f"Ask the helper: {question(country)}"),
        Message("assistant", "", (ToolCall(f"call_{country}", "task", arguments),)),
        Message("tool", capital, tool_call_id=f"call_{country}"),
        Message("assistant", f"The helper says {capital}."),
    ]


class Recorded:
    def __init__(self, backend):
        self.backend, self.name = backend, backend.name
        self.requests, self.replies, self.failures = [], [], []

    async def complete(self, request, on_text):
        self.requests.append(request)
        try:
            self.replies.append(await self.backend.complete(request, on_text))
        except BackendError as error:
            self.failures.append(error)
            raise
        return self.replies[-1]


async def test_the_model_delegates_and_reads_its_childs_answer(make_backend):
    parent, child = Recorded(make_backend(96)), Recorded(make_backend(48))
    history = [*example("France", "Paris"), *example("Italy", "Rome")]
    children = []

    def spawn(spec):
        children.append(AgentLoop([child]).run(spec.prompt))
        return Child(children[-1], session_path="")

    async with System() as system:
        types = [AgentType("helper", "Answers a question.")]
        subagents = Subagents(system, inner=Tools(), types=types, spawn=spawn)
        for country in COUNTRIES:
            loop = AgentLoop([parent], provider=subagents, max_rounds=4)
            run = loop.run([*history, Message("user", f"Ask the helper: {question(country)}")])
            result = await run.result
            await run.drained
            if children:
                break
        assert children, f"no valid call in {len(COUNTRIES)} tries: {parent.replies}"
        answer = await children[0].result

    print(f"\n{parent.name}, try {COUNTRIES.index(country) + 1}: child {answer}, parent {result}")
    assert answer.outcome == "completed"
    assert answer.text.strip()
    results = [each.content for each in parent.requests[-1].messages[len(history) :] if each.role == "tool"]
    assert any(answer.text.strip() in content for content in results)
    assert result.spent.output_tokens > answer.spent.output_tokens > 0
    assert parent.failures + child.failures == []
    for request in parent.requests + child.requests:
        check_pairs(request.messages)
