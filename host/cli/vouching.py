"""What a session says that a person has permitted. A file or a folder may come from anyone, who may lie."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

from retinue.cli.options import Options
from retinue.cli.places import Place
from retinue.cli.streams import UsageError
from retinue.settings.trust import Trust, Wish
from retinue.stores.base import TranscriptError
from retinue.transcript.waiting import at_work


def require_trust(place: Place, options: Options, agrees: Callable[[str], bool] | None = None) -> None:
    """Refuses a session that permits what this user is not known to have permitted, unless they agree now."""
    trust = None if options.trust else _trust_for(place)
    if trust and not trust.is_remembered() and not (agrees and agrees(trust.summary())):
        raise UsageError(f"{trust.summary()}\nPass --trust if you trust it.")


def remember_as_own(place: Place, options: Options) -> None:
    """Notes what the session permits after this user has run it, so that they are not asked about that."""
    with contextlib.suppress(OSError, TranscriptError):  # then they are asked
        if not options.trust and (trust := _trust_for(place)):
            trust.remember()


def _trust_for(place: Place) -> Trust | None:
    if (path := place.portable_path) is None or not place.find():
        return None
    wishes = list(_wishes(place, path))
    return Trust(path.parent, wishes, "session") if wishes else None


def _wishes(place: Place, path: Path) -> Iterator[Wish]:
    root = place.tree()
    yield from (Wish(path, f"allows {rule}") for rule in root.history.grants)
    for _, own in at_work(root):
        for prompt in own.history.prompts.values():
            if (answer := prompt.answer) and answer.reply in ("once", "always"):
                arguments = answer.arguments or prompt.opened.arguments
                yield Wish(path, f"approves {prompt.opened.tool} {arguments}")
