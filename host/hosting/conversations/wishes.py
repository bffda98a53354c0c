"""What the application in this process wants of one conversation. Used on the host's loop."""


class Wishes:
    """These decide whether a run goes on here, and whether the claim is kept between runs."""

    def __init__(self) -> None:
        self.chats = 0  # that are open
        self.writers = 0  # the open chats that have written: for them the claim is kept, to spare a reading
        self.suspenders: set[object] = set()  # the open chats that have suspended it
        self.is_kept = False  # its run goes on though no chat is open
        self.is_left = False  # its last chat has been left, and no run has begun here since
        self.is_suspended = False  # until the next run here, this process does not go on with it unasked

    @property
    def is_wanted(self) -> bool:
        return bool(self.chats or self.is_kept)

    def enter(self) -> None:
        self.chats, self.is_left = self.chats + 1, False

    def leave(self, *, wrote: bool) -> None:
        self.chats, self.writers = self.chats - 1, self.writers - wrote
        self.is_left = not self.is_wanted
