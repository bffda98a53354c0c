"""What the parts of a held conversation need of the objects above them."""

import asyncio
from typing import Any, Protocol

from retinue.hosting.conversations.audience import Audience
from retinue.hosting.conversations.mail import Mail
from retinue.hosting.conversations.options import Given
from retinue.hosting.conversations.outbox import Outbox
from retinue.hosting.conversations.signals import Signals
from retinue.hosting.conversations.stored import StoredConversation
from retinue.runs.answer_format import AnswerFormat
from retinue.stores.base import Store
from retinue.system.future import Future
from retinue.transcript.transcript import Transcript
from retinue.transcript.writer import Writer


class Borrower(Protocol):
    """What the parts need of the `Conversation`, which outlasts the claim."""

    id: str
    given: Given
    audience: Audience
    outbox: Outbox
    store: Store | None  # with none, it has no mailbox and cannot go on anywhere else
    stored: StoredConversation
    loop: asyncio.AbstractEventLoop
    signals: Signals
    last_tries: asyncio.Lock
    closing: bool

    async def prepare(self) -> Given: ...
    async def post(self, mail: Mail) -> bool: ...
    def format_for(self, schema: dict[str, Any], prepared: Given) -> AnswerFormat | None: ...
    def note_message(self, id: str) -> None: ...
    def reconsider(self) -> None: ...


class Holder(Protocol):
    """What the parts need of the `Held`, which lasts as long as the claim."""

    borrower: Borrower
    transcript: Transcript
    writer: Writer
    is_open: bool
    closing: bool

    @property
    def given(self) -> Given: ...
    def open(self) -> Future[None]: ...
    def fall_asleep(self) -> None: ...
