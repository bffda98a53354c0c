"""What a host does with all its conversations, or all of its store's."""

import asyncio
import contextlib

from loguru import logger

from retinue.hosting.conversations import looking, news, running
from retinue.hosting.conversations.conversation import Conversation
from retinue.hosting.conversations.preparing import check_not_preparing
from retinue.hosting.conversations.registry import Prepare, Registry
from retinue.protocol import LiveAgent
from retinue.runs.run import Run
from retinue.stores.base import InUse, NotFound, State, Store, Stored, TranscriptError, unless_unreadable
from retinue.system.future import start_task
from retinue.system.threads import on_store_thread
from retinue.transcript.roots import snapshot

_UNFINISHED: list[State] = ["working", "waiting", "suspended", "blocked"]


async def unfinished(registry: Registry) -> list[str]:
    """Lists the ids with work left. One from an older store counts as suspended, so its log is read."""

    def has_work_left(stored: Stored) -> bool:
        with contextlib.suppress(TranscriptError):
            return snapshot(registry.shared, stored.id, with_children=False).history.unfinished
        return True

    listed = await registry.listing(_UNFINISHED)
    return await on_store_thread(
        lambda: [each.id for each in listed if each.state != "suspended" or has_work_left(each)]
    )


async def resume(registry: Registry, prepare: Prepare | None) -> list[Run]:
    """Resumes each unfinished conversation that nobody holds, unless it is asleep here."""
    held_here = [each for each in registry.open if each.store and each.held and not each.live]
    found = {
        each.id: each.owner for each in held_here if each.held and each.held.transcript.history.unfinished
    }
    for stored in await registry.listing(_UNFINISHED):
        here = registry.with_id(stored.id)
        sleeps_here = stored.state == "waiting" and any(each.waking.is_asleep_here for each in here)
        if not (stored.held or sleeps_here):
            found.setdefault(stored.id, stored.owner)
    resuming = []
    for id, owner in found.items():
        resuming.append(start_task(_resume(registry, id, owner, prepare)))
        await asyncio.sleep(0)  # thousands in one turn would stall the loop
    return [run for run in await asyncio.gather(*resuming) if run]


async def _resume(registry: Registry, id: str, owner: str | None, prepare: Prepare | None) -> Run | None:
    """Logs a failure, so that one conversation that cannot be resumed holds up no other."""
    try:
        given = await registry.prepare(id, prepare) if prepare else None
        conversation = registry.by_id(id, owner)
        if given:
            conversation.give(given, given.checked(registry.setup))
        return await conversation.errands.start(lambda: running.resume_unasked(conversation))
    except (InUse, NotFound):  # another replica came first, or has erased it
        pass
    except Exception:
        if not registry.is_closed:
            logger.exception("The conversation {} could not be resumed", id)
    return None


async def suspend(registry: Registry, grace: float) -> None:
    if registry.worker:
        await registry.worker.stop()
    at_work = [each for each in registry.open if each.held or each.errands or each.waking.is_asleep_here]
    for stopping in [running.suspend(each, grace) for each in at_work]:
        await stopping
    for conversation in at_work:  # so that another host can take it over at once
        if (held := conversation.held) and conversation.store and not held.live:
            await held.close()


async def agents(registry: Registry) -> list[LiveAgent]:
    here = [each for each in registry.open if each.held and each.held.runner.tree.pool.by_id]
    found = [agent for each in here for agent in await looking.agents(each)]
    if store := registry.store:
        ids = {each.id for each in here}
        for stored in await registry.listing(["working", "waiting"]):
            if stored.id not in ids:
                with unless_unreadable():  # its status names what is wrong
                    root = await on_store_thread(snapshot, store, stored.id)
                    found += looking.agents_of(stored, root)
    return found


def page(
    store: Store, owner: str | None, state: State | None, after: Stored | str | None, limit: int
) -> list[Stored]:
    """Lists one page of conversations. It blocks, and `after` may also be the id of the last one."""
    if isinstance(after, str) and (last := store.find(after)) and owner in (None, last.owner):
        after = last
    cursor = after.cursor if isinstance(after, Stored) else after
    return store.conversations(owner=owner, states=state and [state], after=cursor, limit=limit)


async def erase(registry: Registry, id: str | None, owner: str | None) -> None:
    if id is not None:
        check_not_preparing(registry, id)
    for here in list(registry.open) if id is None else registry.with_id(id):
        if here.store and owner in (None, here.owner):
            await _store_what_was_sent(here)
    if id is not None:
        stored = await on_store_thread(lambda: registry.shared.find(id))
        if owner is not None and not (stored and stored.owner == owner):
            raise NotFound(f"there is no conversation {id!r}")
        await _erase(registry, id)
        return
    for each in await registry.listing(owner=owner):
        await _erase(registry, each.id)


async def _store_what_was_sent(conversation: Conversation) -> None:
    """A message that reached the store only after the erasure would bring the conversation back."""
    await conversation.outbox.arrived()
    if held := conversation.held:
        with contextlib.suppress(Exception):  # whoever sent it is told
            await held.acknowledge()


async def _erase(registry: Registry, id: str) -> None:
    here = registry.with_id(id)
    for conversation in here:
        if (held := conversation.held) and (run := conversation.live):
            run.stop()
            await held.runner.stopped(run)
    await on_store_thread(lambda: registry.shared.delete(id))
    for conversation in here:
        await news.stop_if_erased(conversation)
