"""What reaches a conversation from outside. An item is a record that has yet to find its place in a log.

The holder puts an item through `enter`. A reader puts the items that still wait through it too, on its own
copy, and so sees the conversation as it is about to be.
"""

import msgspec

from retinue.protocol import Deliverable, Origin
from retinue.protocol import records as r
from retinue.protocol.spend import add_spent
from retinue.stores.base import Item, TranscriptError
from retinue.system.world import current_world
from retinue.transcript.reading import encode, payload_of
from retinue.transcript.transcript import Transcript
from retinue.transcript.waiting import at_work

Mail = (
    r.Posted
    | r.Options
    | r.PromptAnswered
    | r.CallSettled
    | r.SubagentHalted
    | r.RunCancelled
    | r.RunAdvanced
    | r.Scheduled
    | r.Unscheduled
)
Beginning = r.Posted | r.Scheduled  # only these begin a conversation, with the options that go before them


def as_item(mail: Mail) -> Item:
    """Gives rivals, such as two answers to one prompt, the same key, so that the store keeps the first."""
    match mail:
        case (
            r.Posted(id=key)
            | r.PromptAnswered(id=key)
            | r.CallSettled(key=key)
            | r.RunCancelled(run_id=str(key))
        ):
            pass
        case r.SubagentHalted():
            key = f"{mail.agent_id}#{mail.generation}"
        case _:
            key = current_world().new_id("item")
    return Item(f"{mail.TYPE}:{key}", encode(r.Record(r.FORMAT_VERSION, 0, 0, mail.TYPE, mail)))


def of_item(item: Item) -> Mail:
    try:
        mail = payload_of(msgspec.json.decode(item.data, type=r.Record))
    except msgspec.DecodeError as error:
        raise TranscriptError(f"the item {item.key!r} in the mailbox is spoilt: {error}") from None
    if not isinstance(mail, Mail):
        raise TranscriptError(f"the item {item.key!r} in the mailbox is from a newer Retinue: upgrade it")
    return mail


def enter(root: Transcript, mail: Mail) -> Transcript | None:
    """Records mail where it belongs and gives that transcript, or gives None if it has no effect."""
    history = root.history
    if (place := _place_of(root, mail)) is None:
        return None
    match mail:
        case r.PromptAnswered(reply="always"):
            for rule in place.history.prompts[mail.id].opened.rules:
                if rule not in history.grants:
                    root.record(r.Granted(tool=rule))
        case r.RunCancelled() if run := history.open_run:
            spent = add_spent(run.total, root.spent_below())
            root.record(r.RunClosed(outcome="cancelled", spent=spent))
    if isinstance(mail, r.CallSettled) and (opened := place.history.operation(mail.key)):
        kind, id = opened.operation.kind, opened.operation.id
        turn = Deliverable(kind, body=mail.result, origin=Origin(kind=kind, operation=id, key=opened.key))
        place.record(r.OperationClosed(id=id, turn=turn))
    else:
        place.record(mail)
    is_news = not isinstance(mail, r.Options | r.Scheduled | r.Unscheduled)
    if is_news and history.open_run and history.open_run.waiting:
        root.record(r.RunAdvanced())
    return place


def has_effect(root: Transcript, mail: Mail) -> bool:
    return _place_of(root, mail) is not None


def _place_of(root: Transcript, mail: Mail) -> Transcript | None:
    history = root.history
    match mail:
        case r.Posted():
            counts = True
        case r.Options():
            counts = history.options | mail != history.options
        case r.RunCancelled():
            run = history.open_run
            counts = history.unfinished and mail.run_id in (None, run and run.opened.run_id)
        case r.RunAdvanced():
            counts = history.blocked is not None
        case r.Scheduled(schedule=new):
            old = history.schedules.get(new.key)  # a cron line that is given again keeps its next time
            counts = old != (msgspec.structs.replace(new, at=old.at) if old and new.cron else new)
        case r.Unscheduled():
            counts = mail.key in history.schedules
        case _:
            return next((own for _, own in at_work(root) if _is_for(own, mail)), None)
    return root if counts else None


def _is_for(own: Transcript, mail: r.PromptAnswered | r.CallSettled | r.SubagentHalted) -> bool:
    history = own.history
    if isinstance(mail, r.PromptAnswered):
        return mail.id in history.prompts and history.prompts[mail.id].answer is None
    if isinstance(mail, r.CallSettled):
        is_open = any(call.key == mail.key and not call.settled for call in history.open_calls())
        return is_open or history.operation(mail.key) is not None
    child = history.children.get(mail.agent_id, mail.generation)
    return child is not None and not (child.settled or child.halted)
