"""Finished children, which move from a history to blobs so that it does not grow with its past."""

import hashlib

import msgspec

from retinue.transcript.children import Delegated
from retinue.transcript.history import History
from retinue.transcript.reading import encode
from retinue.transcript.writer import Writer

FINISHED_KEPT = 32


def retire_finished(history: History, writer: Writer | None, log: str) -> None:
    no_model = not history.length  # a parent that is not our loop hears of its children in its own way
    children = history.children.by_key.values()
    over = [child for child in children if child.settled and (no_model or history.is_over(child))]
    over = [child for child in over if not (child.by_code and history.open_call(child.call_id))]
    for child in over[:-FINISHED_KEPT]:
        was_newest, name = history.children.retire(child)
        if writer and was_newest and not child.by_code:  # no model knows its id
            writer.put_blob(_key(log, "agent", child.agent_id), encode(child))
            if name:
                writer.put_blob(_key(log, "name", name), encode(child.agent_id))


async def find(history: History, writer: Writer | None, log: str, id_or_name: str) -> Delegated | None:
    """Finds an agent's newest generation, retired or not. A name means the agent that was last given it."""
    children = history.children
    if child := children.get(id_or_name) or children.get(children.names.get(id_or_name, "")):
        return child
    if writer is None or not children.retired:
        return None

    async def fetch(kind: str) -> bytes | None:
        return await writer.read(lambda: writer.blob(_key(log, kind, id_or_name)))

    if found := await fetch("agent"):
        return msgspec.json.decode(found, type=Delegated)
    named = await fetch("name")
    return await find(history, writer, log, msgspec.json.decode(named, type=str)) if named else None


def _key(log: str, kind: str, name: str) -> str:
    return f"{kind}-{hashlib.sha256(encode([log, name])).hexdigest()[:24]}.json"
