"""Actor messages are plain immutable data, so an exchange can be logged as JSON and replayed."""

import functools
import json
import math
import operator
from collections import defaultdict

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import inspect as kinds

from retinue import CompletionBus, System
from retinue.actors import four_actors
from retinue.actors.logic import Logic, encode_message
from retinue.protocol import Deliverable
from retinue.protocol import messages as m

from support.family import COLOUR, Family
from support.harness import answer, task, wait

MESSAGES = [
    kind
    for kind in vars(m).values()
    if isinstance(kind, type) and issubclass(kind, m.ActorMessage) and not kind.__subclasses__()
]
SCALARS = {
    kinds.StrType: st.text(max_size=5),
    kinds.IntType: st.integers(-1, 2**53),
    kinds.FloatType: st.floats(allow_nan=False, allow_infinity=False),
    kinds.BoolType: st.booleans(),
    kinds.NoneType: st.none(),
}


def decode_message(text):
    return msgspec.convert(json.loads(text), functools.reduce(operator.or_, MESSAGES))


def values_of(kind):
    """A strategy for an annotation. It fails on any type that can change, or can hold a live object."""
    match kind:
        case kinds.StructType():
            assert kind.cls.__struct_config__.frozen, kind.cls
            return st.builds(kind.cls, **{field.name: values_of(field.type) for field in kind.fields})
        case kinds.UnionType():
            return st.one_of([values_of(each) for each in kind.types])
        case kinds.VarTupleType():
            return st.lists(values_of(kind.item_type), max_size=2).map(tuple)
        case kinds.TupleType():
            return st.tuples(*map(values_of, kind.item_types))
        case kinds.LiteralType():
            return st.sampled_from(kind.values)
    return SCALARS[type(kind)]


def test_every_message_that_an_actor_handles_is_covered():
    assert {kind for actor in four_actors() for kind in actor.handlers} <= set(MESSAGES)


@pytest.mark.parametrize("kind", MESSAGES)
@settings(max_examples=10)
@given(data=st.data())
def test_a_message_is_immutable_all_the_way_down_and_survives_json(kind, data):
    message = data.draw(values_of(kinds.type_info(kind)))
    assert decode_message(encode_message(message)) == message
    with pytest.raises(AttributeError):
        message.scope = 0


async def busy_day(system):
    for background in (False, True):
        family = Family(system, background=background, max_live=3, on_child_park=lambda **_: None)
        await family.with_question("b", "c", schema=COLOUR)
        await family.begin(task("refused"), answer("worker-1", "prose"), wait("worker-2"))
        family.children.release("a", "b")
        await family.begin(answer("worker-1", fields={"colour": "blue"}), wait("worker-1"), wait("worker-2"))
        await family.ask("worker-3")
        family.run.cancel()
        await family.run.drained


async def unlimited_grace(system):
    family = Family(system, cancel_grace=math.inf, drain_grace=math.inf)
    await family.start("a")
    family.run.cancel()
    await family.run.drained


async def text_that_is_not_unicode(system):
    family = Family(system)
    batch = await family.start("a")
    family.children["a"].release(b"caf\xe9.txt".decode(errors="surrogateescape"))
    await batch


async def extras_given_as_a_dict(system):
    bus = CompletionBus(system)
    await bus.push(Deliverable("news", body="Text.", extras={"key": "value"}))
    await bus.drain()


@pytest.mark.parametrize(
    "scenario", [busy_day, unlimited_grace, text_that_is_not_unicode, extras_given_as_a_dict]
)
async def test_a_real_exchange_replays_from_its_json_log(scenario, monkeypatch):
    received, sent = defaultdict(list), defaultdict(list)
    receive, tell = Logic.receive, Logic.tell
    monkeypatch.setattr(
        Logic,
        "receive",
        lambda self, message: (received[self.address].append(message), receive(self, message)),
    )
    monkeypatch.setattr(
        Logic, "tell", lambda self, *letter: (sent[self.address].append(letter), tell(self, *letter))
    )
    async with System() as system:
        await scenario(system)
    original = dict(sent)
    sent.clear()

    log = {
        address: [encode_message(message) for message in messages] for address, messages in received.items()
    }
    for actor in four_actors():
        for line in log.get(actor.address, ()):
            receive(actor, decode_message(line))
    assert original and sent == original
    assert all(hash(message) is not None for letters in original.values() for _, message in letters)
