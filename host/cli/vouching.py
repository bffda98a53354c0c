"""What a session says that a person has permitted. A file or a folder may come from anyone, who may lie."""

import contextlib
import os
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
        permits = "; ".join(wish.text for wish in trust.wishes)
        raise UsageError(f"to trust what {place.name} says was permitted, pass --trust. It {permits}")


def require_known_root(place: Place, root: Path) -> None:
    """Refuses a root that only the session names. It could be `/`, or a project whose rules allow much."""
    trust = None if os.path.realpath(root) == os.path.realpath(".") else _trust_in_root(place, root)
    if trust and not trust.is_remembered():
        raise UsageError(f"the session's project is {root}: to work there, pass it as --root")


def remember_root(place: Place, root: Path) -> None:
    """Notes that this user has chosen the root. That comes before the run, which may be killed."""
    with contextlib.suppress(OSError):  # then they must name it again
        if trust := _trust_in_root(place, root):
            trust.remember()


def remember_as_own(place: Place, options: Options) -> None:
    """Notes what the session permits after this user has run it, so that they are not asked about that."""
    with contextlib.suppress(OSError, TranscriptError):  # then they are asked
        if not options.trust and (trust := _trust_for(place)):
            trust.remember()


def _trust_in_root(place: Place, root: Path) -> Trust | None:
    """Gives none if the user has put the file or the store in the root. It holds for a folder's sessions."""
    path, real = place.portable_path, Path(os.path.realpath(root))
    if path is None or real == (place.file or path.parent).parent:
        return None
    return Trust(path.parent, [Wish(path.parent, f"works in {real}")], "session")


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
