"""Taking back whole turns."""

import copy
from collections.abc import Iterable

from retinue.protocol import records as r
from retinue.transcript.history import History
from retinue.transcript.reading import payloads


def rewind_within(history: History, turns: int) -> r.Rewound | None:
    """None if a summary or a note of open work covers some of those turns."""
    window = history.window
    return (
        r.Rewound(to=window.turns[-turns], turns=turns)
        if turns <= len(window.turns) and not window.head
        else None
    )


def rewind_through(records: Iterable[r.Record], turns: int) -> r.Rewound:
    """It folds the whole transcript, to find what the model saw before the turn began."""
    history = History()
    before_turns: list[r.Window] = []
    for record, payload in payloads(records):
        if isinstance(payload, r.Rewound):
            del before_turns[-payload.turns :]
        is_user = isinstance(payload, r.MessageAdded) and payload.message.role == "user"
        before = _copy(history.window) if is_user else None
        history.apply(payload, record.ts)
        if before and len(history.window.turns) > len(before.turns):
            before_turns.append(before)
    if turns > len(before_turns):
        raise ValueError(f"cannot take back {turns} turns: the conversation has {len(before_turns)}")
    window = before_turns[-turns]
    return r.Rewound(to=window.base + len(window.messages), turns=turns, window=window)


def _copy(window: r.Window) -> r.Window:
    copied = copy.copy(window)
    copied.messages, copied.turns, copied.request = (
        list(window.messages),
        list(window.turns),
        list(window.request),
    )
    return copied
