"""The tree of a session."""

from retinue.cli.places import Place
from retinue.display.recorded import Recording
from retinue.display.stored import read_stored
from retinue.stores.base import TranscriptError


def read_place(place: Place, *, live: bool = False) -> Recording:
    """`live` says that it has not stopped."""
    recording = read_stored(place.logs, place.id, live=live)
    if not recording.root.is_read:
        raise TranscriptError(f"{place.name} is empty")
    return recording
