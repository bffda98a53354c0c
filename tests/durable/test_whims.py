"""Whatever a user and the models do over many turns, the conversation ends and its books balance."""

import asyncio
import re
from collections import Counter

import pytest

from retinue.agent_loop.conversation import check_well_formed
from retinue.hosting.conversations.events import stored_events
from retinue.protocol import records as r
from retinue.stores.base import EVENTS
from retinue.testing import simulate
from retinue.transcript.reading import payload_of, read_log

from support.harness import unwrapped
from support.whims import User, Whims

FAULTS = ("error", "internal-error", "unstoppable", "spawn-failed", "park-idle")


async def live(whims, system):
    async with User(whims, system) as user:
        await user.open()
        await user.play()
        await user.see_through()
        whims.moves_left = 0
        await user.send()
        await user.see_through()
        await asyncio.sleep(40)
        for run in user.runs:
            assert run.result.done(), user.runs.index(run)
            assert run.result.get().reason not in FAULTS, run.result.get()
        assert user.runs[-1].result.get().reason in (None, "budget-exhausted")
        assert not await user.chat.agents() and not await user.chat.prompts()
        messages = user.chat.messages
        await user.restart()
        assert user.chat.messages == messages
    check_calls(whims)
    check_books(whims, user)


def logs_of(store):
    names = [each for each in store.logs("c") if each != EVENTS]
    return {name: [payload_of(each) for each in read_log(store, "c", name, name)] for name in names}


def messages_in(log):
    return [each.message for each in log if isinstance(each, r.MessageAdded)]


def check_calls(whims):
    for messages in whims.requests:
        check_well_formed(messages)
    assert all(count == 1 for number, count in whims.effects.items() if number)
    for message in (each for log in logs_of(whims.store).values() for each in messages_in(log)):
        if "never ran" in message.content:
            assert (
                int(message.tool_call_id or re.search(r"call (\d+)", message.content)[1]) not in whims.began
            )


def check_books(whims, user):
    logs, events = logs_of(whims.store), list(stored_events(whims.store, "c"))
    reads = Counter(each.content for each in messages_in(logs[""]))
    assert {reads[text] for text in user.sent} <= ({0, 1} if user.did & {"crash", "rewind"} else {1})
    for log in logs.values():
        ends = [(each.agent_id, each.generation) for each in log if isinstance(each, r.SubagentSettled)]
        assert len(ends) == len(set(ends))
    ends = [
        each for each in map(unwrapped, events) if each.type == "run-ended" and each.reason != "suspended"
    ]
    assert all(count == 1 for id, count in Counter(each.run_id for each in ends).items() if id)
    paid = [each for log in logs.values() for each in log if isinstance(each, r.MessageAdded | r.SpendAdded)]
    billed = tokens_in(each for each in events if each.type == "run-ended")
    assert billed == tokens_in(paid) == (whims.store.usage().output_tokens or 0)


def tokens_in(records):
    return sum(each.spent.output_tokens or 0 for each in records if each.spent)


@pytest.mark.guarantee("durable.resume")
@pytest.mark.parametrize("seed", [pytest.param(n, marks=[pytest.mark.sweep] * (n >= 10)) for n in range(300)])
def test_a_conversation_of_whims_ends_well(seed):
    whims = Whims(seed)
    simulate(lambda system: live(whims, system), seed=seed)
