"""Taking back whole turns."""

from collections.abc import Iterable

import msgspec

from retinue.protocol import records as r
from retinue.protocol.spend import add_spent
from retinue.transcript.history import History
from retinue.transcript.reading import payloads
from retinue.transcript.transcript import Transcript


def take_back(root: Transcript, rewound: r.Rewound) -> None:
    """Records a rewind. Spend that no result has reported is left for the next run to report."""
    unreported = root.history.unreported
    if run := root.history.run:
        spent = add_spent(run.total, root.spent_below())
        unreported = run.unreported_of(spent)
        if run.closed is None:
            root.record(r.RunClosed(outcome="cancelled", spent=spent))
    root.record(msgspec.structs.replace(rewound, unreported=unreported))


def turns_begun(history: History, turns: int) -> int:
    """Counts how many of the last `turns` have begun. A prompt that waits to be read is the last turn."""
    run = history.open_run
    return turns - bool(history.inbox and not (run and (run.prompted or run.replied)))


def rewind_within(history: History, turns: int) -> r.Rewound | None:
    """Plans a rewind from the history alone, or gives None if a summary covers some of those turns."""
    window = history.window
    if not turns:
        return r.Rewound(to=history.length, turns=0)
    if turns > len(window.turns) or window.head:
        return None
    return r.Rewound(to=window.turns[-turns], turns=turns)


def rewind_through(records: Iterable[r.Record], turns: int) -> r.Rewound:
    """Plans a rewind by folding the whole transcript, to find what the model saw before the turn."""
    history = History()
    before_turns: list[r.Window] = []
    for record, payload in payloads(records):
        if isinstance(payload, r.Rewound):
            del before_turns[len(before_turns) - payload.turns :]
        is_user = isinstance(payload, r.MessageAdded) and payload.message.role == "user"
        before = _copy(history.window) if is_user else None
        history.apply(payload, record.ts)
        if before and len(history.window.turns) > len(before.turns):
            before_turns.append(before)
    if turns > len(before_turns):
        raise too_many_turns(turns, len(before_turns))
    window = before_turns[-turns]
    return r.Rewound(to=window.base + len(window.messages), turns=turns, window=window)


def too_many_turns(turns: int, most: int) -> ValueError:
    return ValueError(f"cannot take back {turns} turns: the conversation has {most}")


def _copy(window: r.Window) -> r.Window:
    return msgspec.structs.replace(
        window, messages=window.messages[:], turns=window.turns[:], request=window.request[:]
    )
