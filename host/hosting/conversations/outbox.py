"""What this process posts to one conversation's mailbox, in order. Used on the host's loop."""

import asyncio
import contextlib
from typing import Protocol

from retinue.hosting.conversations.errands import Errands
from retinue.hosting.conversations.mail import Beginning, Mail, has_effect
from retinue.hosting.conversations.stored import StoredConversation
from retinue.protocol import RunResult
from retinue.protocol import records as r
from retinue.stores.base import StoreUnreachable, TranscriptError
from retinue.system.future import Future, Promise, resolved
from retinue.system.threads import on_store_thread

_POST_AGAIN_AFTER = 1.0
_FIRST_PAUSE, _HOLDER_GETS = 0.01, 2.0


class Sender(Protocol):
    """This is what an `Outbox` needs of its `Conversation`."""

    stored: StoredConversation
    errands: Errands
    loop: asyncio.AbstractEventLoop
    closing: bool

    @property
    def opening_with_mail(self) -> Future[None] | None: ...
    async def post(self, mail: Mail, *, may_make: bool = True) -> bool: ...


class Outbox:
    """New options wait here until something else is sent, since they alone do not make a conversation."""

    def __init__(self, sender: Sender) -> None:
        self._sender = sender
        self._last_post: Future[bool] | None = None
        self._last_held_back: Future[bool] | None = None
        self.all_options: r.Options | None = None  # an erased conversation begins again with these
        self._unsent: r.Options | None = None
        self._own: set[str] = set()  # the messages in the mailbox that this process means to answer itself

    @property
    def is_posting(self) -> bool:
        return any(post and not post.done() for post in (self._last_held_back, self._last_post))

    async def posted(self) -> None:
        """Returns once all that has been submitted is stored, or has failed."""
        for post in filter(None, (self._last_held_back, self._last_post)):
            with contextlib.suppress(Exception):  # whoever submitted it is told
                await post

    @property
    def is_under_way(self) -> bool:
        """Whether something that was sent has reached neither the mailbox nor the open conversation."""
        return self.is_posting or self._sender.opening_with_mail is not None

    async def arrived(self) -> None:
        """Returns once nothing that was sent is under way, so that a stop comes after it."""
        with contextlib.suppress(Exception):  # whoever sent it is told
            await (self._sender.opening_with_mail or resolved(None))
        await self.posted()

    async def cancel_entered(self, *results: Future[RunResult]) -> None:
        """Gives the holder a moment to act on a cancel, and then the `results` that it ends to come.

        Otherwise what is sent next, to that holder, could overtake the cancel and be ended by it.
        """
        pause = _FIRST_PAUSE
        with contextlib.suppress(TimeoutError, TranscriptError):
            async with asyncio.timeout(_HOLDER_GETS):
                await self.arrived()
                while not self._sender.closing and await on_store_thread(self._sender.stored.has_cancel):
                    await asyncio.sleep(pause)
                    pause *= 2
                for result in results:
                    await result

    def submit(self, mail: Mail, *, may_make: bool = True) -> Future[bool]:
        """Posts mail after all that was sent earlier, also what waits for the claim, to keep their order."""
        opening = self._sender.opening_with_mail
        if opening is None or opening.done():
            return self._post(mail, may_make)
        promise = self._last_held_back = Promise[bool](self._sender.loop)
        opening.add_done_callback(
            lambda _: self._post(mail, may_make).add_done_callback(lambda post: promise.fulfil(post.get))
        )
        return promise

    def _post(self, mail: Mail, may_make: bool) -> Future[bool]:
        if self._sender.stored.store and (options := self.take_options()):
            self._post(options, may_make and isinstance(mail, Beginning))
        before = self._last_post

        async def in_turn() -> bool:
            try:
                if before and not before.done():
                    await before  # if that one fails, so does this, which keeps the order
                return await self._sender.post(mail, may_make=may_make)
            except Exception:
                if isinstance(mail, r.Options):
                    self.put_back(mail)
                raise

        self._last_post = self._sender.errands.start(in_turn)
        return self._last_post

    def insist(self, mail: Mail) -> None:
        """Posts mail for a `Run`, which cannot report a failure, and so keeps trying through an outage."""
        posting = self.submit(mail, may_make=False)

        async def again_if_it_fails() -> None:
            try:
                await posting
            except StoreUnreachable:
                await asyncio.sleep(_POST_AGAIN_AFTER)
                if not self._sender.closing:
                    self.insist(mail)

        self._sender.errands.chore(again_if_it_fails)

    async def store(self, mail: Mail, may_make: bool, *, is_own: bool) -> bool:
        """Puts mail in the mailbox now, ahead of what waits its turn. Gives False if it was not put there."""
        own = {mail.id} if is_own and isinstance(mail, r.Posted) else set()
        self._own |= own  # beforehand, since the holder may hear of it before the store has answered
        is_new = await on_store_thread(self._sender.stored.post, mail, may_make, self.all_options)
        if not is_new:
            self._own -= own
        return is_new

    def take_if_own(self, message_id: str) -> bool:
        """Gives whether this process posted the message for itself, and forgets that."""
        is_own = message_id in self._own
        self._own.discard(message_id)
        return is_own

    def disown_messages(self) -> None:
        self._own.clear()

    # Options

    def add_options(self, options: r.Options) -> None:
        self.all_options = (self.all_options or r.Options()) | options
        self._unsent = (self._unsent or r.Options()) | options

    def take_options(self) -> r.Options | None:
        options, self._unsent = self._unsent, None
        return options

    def put_back(self, options: r.Options) -> None:
        """Takes back options that could not be stored. Those that were added since then still win."""
        self._unsent = options | (self._unsent or r.Options())

    async def send_options(self, wanted: r.Options) -> None:
        """Returns once the store has the `wanted` and the unsent options, if the conversation exists."""
        stored, root = await on_store_thread(self._sender.stored.read, with_children=False)
        if stored and has_effect(root, options := wanted | (self.take_options() or r.Options())):
            await self.submit(options, may_make=False)
