"""Reading a conversation from its store and posting to it, with no claim."""

from dataclasses import dataclass

from retinue.hosting.conversations import mail as mailbox
from retinue.protocol import records as r
from retinue.stores.base import Logs, NotFound, Store, Stored
from retinue.transcript.roots import snapshot
from retinue.transcript.transcript import Transcript


@dataclass(frozen=True, slots=True)
class StoredConversation:
    """Each method blocks, and raises `NotFound` if the conversation is another owner's."""

    id: str
    owner: str | None
    logs: Logs
    store: Store | None

    def check_owner(self) -> bool:
        """Gives False while it could still become another's, since it has no owner yet."""
        return self.owner is None or ((stored := self.find()) is not None and stored.owner is not None)

    def find(self) -> Stored | None:
        stored = self.store.find(self.id) if self.store else None
        if stored and self.owner is not None and stored.owner not in (None, self.owner):
            raise NotFound(f"there is no conversation {self.id!r}")
        return stored

    def post(self, mail: mailbox.Mail, may_make: bool, options: r.Options | None) -> bool:
        """Gives False for a repeat, and if there is no such conversation and the mail does not begin one.

        One that it begins is first given the `options`.
        """
        assert self.store is not None
        makes = may_make and isinstance(mail, mailbox.Beginning | r.Options)
        item, options = mailbox.as_item(mail), None if options == mail else options
        while True:
            try:
                return self.store.post(self.id, item, self.owner, make=makes and options is None)
            except NotFound:
                if not makes:
                    return False
                if options is None:
                    raise
            self.store.post(self.id, mailbox.as_item(options), self.owner)

    def has_cancel(self) -> bool:
        """Whether a cancel waits in its mailbox."""
        items = self.store.mail(self.id) if self.store else []
        return any(isinstance(mailbox.of_item(item), r.RunCancelled) for item in items)

    def read(self, *, with_children: bool = True) -> tuple[Stored | None, Transcript]:
        """Gives the conversation as it will be once the mail that waits for it has been entered."""
        root = snapshot(self.logs, self.id, with_children=with_children)
        stored = self.find()  # afterwards, or another owner could make the conversation in between
        assert root.writer is not None
        for item in root.writer.mail_at_opening:
            mailbox.enter(root, mailbox.of_item(item))
        return stored, root
