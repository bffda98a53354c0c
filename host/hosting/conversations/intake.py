"""Moving a held conversation's mail into its logs, and telling the agents that wait for it."""

import asyncio
from collections.abc import Sequence

from retinue.hosting.conversations import mail as mailbox
from retinue.hosting.conversations.borrower import Holder
from retinue.hosting.conversations.mail import Mail
from retinue.hosting.conversations.runner import Runner
from retinue.hosting.conversations.schedules import move_on
from retinue.protocol import RunEnded
from retinue.protocol import records as r
from retinue.protocol.spend import spent_beyond
from retinue.runs.cancel_scope import CANCEL
from retinue.runs.core import RunCore
from retinue.stores.base import Item
from retinue.system.alarm import Alarm
from retinue.system.threads import on_store_thread
from retinue.system.world import world_of
from retinue.transcript.run_state import RunState


class Intake:
    """Mail comes from the store's mailbox, from this process, and from schedules. Used on the host's loop."""

    def __init__(self, held: Holder, runner: Runner) -> None:
        self._held, self._borrower, self._runner = held, held.borrower, runner
        self._transcript, self._writer = held.transcript, held.writer
        self.early: list[Mail] = []  # what was delivered before the conversation was open
        self._taking, self._taken = asyncio.Lock(), set[str]()
        self.sent_up_to = 0  # the lines that must be stored for each message so far to be
        self._options, self._options_up_to = r.Options(), 0  # and likewise for the latest options
        self._schedule_alarm = Alarm(held.borrower.loop)

    @property
    def has_unsaved_options(self) -> bool:
        return self._writer.stored < self._options_up_to

    def take_unsaved_options(self) -> r.Options | None:
        """Gives back the options that this claim has yet to store, so that they are not lost with it."""
        options, self._options_up_to = self._options if self.has_unsaved_options else None, 0
        return options

    def open(self, prepared: r.Options | None, waiting: dict[str, Mail]) -> None:
        """Enters all that came before the conversation was open, in the order of its coming.

        A run that waits for this was asked for after any cancel that is found here, and so is spared.
        """
        spared = self._runner.live
        if prepared:
            mailbox.enter(self._transcript, prepared)
        self._take(waiting, spared)
        early, self.early = self.early, []
        for each in early:
            if isinstance(each, r.RunCancelled):
                self._end_stored_run(self._ended_by(each, spared))
                self.deliver(each, spared)
                self._cancel_unread()
            else:
                self.deliver(each)
        if any(run.has_untold_cancel for run in self._runner.unended(None)):
            self.deliver(r.RunCancelled(), spared)  # its messages have started another run
        self._runner.bind()
        self._send_what_is_due()

    def _cancel_unread(self) -> None:
        """Cancels the unread messages along with a run, which may end before it can read them."""
        history = self._transcript.history
        if len(history.inbox) > len(history.cancelled):
            self._transcript.record(r.RunCancelled())

    def note_cancel(self, run: RunCore) -> None:
        """Takes the cancel of a run here, which may have started before the conversation was open."""
        if not self._held.is_open:
            self.early.append(r.RunCancelled())  # behind the messages, or they would start another run
            if (stored := self._transcript.history.open_run) and stored.opened.run_id == run.stream.run_id:
                run.stream.run_id = world_of(run.loop).new_id("run")  # so that only `open` ends that one
            return
        self._cancel_unread()
        if not run.stream.seq:
            self._end_stored_run([run])

    def _end_stored_run(self, cancelled: Sequence[RunCore]) -> None:
        """Ends the unfinished run that a cancelled one never took up. The next run reports its spend."""
        stored = self._transcript.history.open_run
        if stored is None or self._runner.unended(stored.opened.run_id):
            return
        if cancelled:  # it has yet to record its own end, and does that under this id
            cancelled[0].stream.run_id = stored.opened.run_id
        else:
            self._transcript.record(r.RunClosed(outcome="cancelled"))
            self._tell_of_cancel(stored)

    def close(self) -> None:
        self._schedule_alarm.close()

    async def take_mail(self) -> None:
        if (store := self._borrower.store) is None:
            return
        async with self._taking:
            if waiting := self.untaken(await on_store_thread(store.mail, self._borrower.id)):
                await self._runner.read_children()
            if not self._held.closing:
                self._take(waiting)

    def untaken(self, items: Sequence[Item]) -> dict[str, Mail]:
        """Reads the mailbox's items by key, leaving out those whose removal has yet to be stored."""
        self._taken.intersection_update(item.key for item in items)
        return {item.key: mailbox.of_item(item) for item in items if item.key not in self._taken}

    def _take(self, waiting: dict[str, Mail], spared: RunCore | None = None) -> None:
        for key, each in waiting.items():
            runs = self._ended_by(each, spared)
            self.deliver(each, spared)
            self._taken.add(key)
            if runs:
                # The run records its own end, and a crash before that must find the item again.
                runs[0].result.add_done_callback(lambda _, key=key: self._writer.take(key))  # type: ignore[misc]
            else:
                self._writer.take(key)

    def _ended_by(self, mail: Mail, spared: RunCore | None) -> list[RunCore]:
        runs = self._runner.unended(mail.run_id) if isinstance(mail, r.RunCancelled) else []
        return [run for run in runs if run is not spared]

    def deliver(self, mail: Mail, spared: RunCore | None = None) -> bool:
        """Enters mail, and tells whoever waits for it. Gives False if it is known to have had no effect."""
        if not self._held.is_open:
            self.early.append(mail)
            return True
        runner, run, was_open = self._runner, self._runner.live, self._transcript.history.open_run
        if isinstance(mail, r.SubagentHalted) and runner.can_halt(mail.agent_id):
            runner.tree.pool.by_id[mail.agent_id].halt()
            return True
        if runs := self._ended_by(mail, spared):
            for each in runs:
                each.stop(CANCEL)
            if not was_open or runner.unended(was_open.opened.run_id):
                return True
        if (place := mailbox.enter(self._transcript, mail)) is None:
            return False
        match mail:
            case r.Posted():
                self.sent_up_to = self._writer.added
                if run and run.rounds and run is not spared:
                    run.rounds.hear(mail)
                self._borrower.note_message(mail.id)
            case r.Options():
                self._options = (self.take_unsaved_options() or r.Options()) | mail
                self._options_up_to = self._writer.added
                runner.bind()
            case r.PromptAnswered():
                runner.tree.approvals.hear(mail)
            case r.CallSettled():
                runner.catch_up_bus(place)
            case r.RunCancelled():
                runner.catch_up_bus(place)
                self._tell_of_cancel(was_open)
            case r.Scheduled() | r.Unscheduled():
                self._send_what_is_due()
        return True

    def _tell_of_cancel(self, run: RunState | None) -> None:
        """Stores the last event of a run that was cancelled while it was not at work."""
        spent = spent_beyond(run.closed.spent, run.reported) if run and run.closed else None
        run_id = run.opened.run_id if run else ""
        self._runner.store_event(RunEnded("cancelled", spent=spent or None, run_id=run_id))

    def _send_what_is_due(self) -> None:
        now, schedules = world_of(self._borrower.loop).now(), self._transcript.history.schedules
        for message in move_on(self._transcript, now):
            self.deliver(message)
        if schedules:
            self._schedule_alarm.set_at(min(each.at for each in schedules.values()), self._send_what_is_due)
