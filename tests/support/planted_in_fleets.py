"""Faults for the rules that only a restart with other options, or a fleet, can show to be broken."""

import asyncio

from msgspec.structs import replace

from retinue.hosting.conversations import mail
from retinue.hosting.conversations.chat import Chat
from retinue.hosting.conversations.conversation import Conversation
from retinue.hosting.conversations.following import Follower
from retinue.hosting.conversations.intake import Intake
from retinue.protocol import RunEnded
from retinue.protocol import records as r
from retinue.runs.budget import Ledger
from retinue.stores import claims, sql
from retinue.stores.sql_store import SqlStore
from retinue.system.world import current_world
from retinue.testing.scenarios.crashed import crashed
from retinue.testing.scenarios.served import served
from retinue.transcript.history import History
from retinue.transcript.transcript import Transcript
from retinue.transcript.writer import Writer

from support.planted import PLANTED, around, nothing

# By name: the fault, the rule that must catch it, and the scenarios that must.
PLANTED_IN = {
    f"{name} in {kind.__name__}": (*PLANTED[name], kind)
    for name, kind in [
        ("started_call_is_repeated", served),
        ("unsettled_childrens_spend_is_forgotten", served),
        ("summary_drops_the_request", crashed),
    ]
}


def caught_by(rule, kind=served):
    def register(plant):
        PLANTED_IN[plant.__name__] = plant, rule, kind
        return plant

    return register


def forget_on_reading(patch, **options):
    def fold(real, transcript):
        real(transcript)
        transcript.history.options = replace(transcript.history.options, **options)

    around(patch, Transcript, "fold", fold)


@caught_by("durable.options", crashed)
def deny_is_forgotten_in_a_restart(patch):
    forget_on_reading(patch, deny=None)


@caught_by("durable.budget", crashed)
def budget_is_forgotten_in_a_restart(patch):
    forget_on_reading(patch, budget=None)


@caught_by("durable.budget", crashed)
def earlier_spend_counts_twice(patch):
    def carry_over(real, ledger, spent, budgeted, agents):
        real(ledger, spent, budgeted and budgeted + budgeted, agents)

    around(patch, Ledger, "carry_over", carry_over)


@caught_by("durable.closed")
def older_code_runs_without_the_deps(patch):
    forget_on_reading(patch, needs_deps=False)


@caught_by("fleet.asleep")
def dead_hosts_work_is_never_due(patch):
    def standing(real, history, *when):
        standing = real(history, *when)
        return replace(standing, wake_at=None) if standing.state == "working" else standing

    around(patch, History, "standing", standing)


@caught_by("fleet.anywhere")
def follower_misses_the_end(patch):
    async def take(real, follower, event):
        if not isinstance(event, RunEnded):
            await real(follower, event)

    around(patch, Follower, "_take", take)


@caught_by("durable.mailbox")
def item_leaves_the_mailbox_in_a_later_write(patch):
    around(patch, Writer, "take", lambda *call: asyncio.get_running_loop().call_later(1, *call))


@caught_by("durable.mailbox")
def rival_answers_have_keys_of_their_own(patch):
    def as_item(real, each):
        item = real(each)
        return (
            replace(item, key=current_world().new_id("item")) if isinstance(each, r.PromptAnswered) else item
        )

    around(patch, mail, "as_item", as_item)


@caught_by("fleet.timer")
def due_time_sends_two_messages(patch):
    def deliver(real, intake, each, *more):
        if isinstance(each, r.Posted) and each.text == "tick":
            real(intake, replace(each, id=f"{each.id} again"), *more)
        return real(intake, each, *more)

    around(patch, Intake, "deliver", deliver)


@caught_by("fleet.later")
def timeout_goes_round_the_mailbox(patch):
    async def post(real, conversation, each, **how):
        if isinstance(each, r.CallSettled) and each.result.endswith("timeout"):
            return conversation.held.intake.deliver(each)
        return await real(conversation, each, **how)

    around(patch, Conversation, "post", post)


@caught_by("fleet.usage")
def new_claim_forgets_what_was_spent(patch):
    patch.setattr(claims, "spent_of", nothing)


@caught_by("fleet.erase")
def erase_spares_what_another_host_holds(patch):
    around(
        patch,
        SqlStore,
        "delete",
        lambda real, store, id: ((it := store.find(id)) and it.held) or real(store, id),
    )


@caught_by("fleet.usage")
def erase_takes_the_usage_with_it(patch):
    patch.setattr(sql, "DELETE", (*sql.DELETE, "DELETE FROM retinue2_usage"))


@caught_by("durable.mailbox")
def stop_from_another_host_is_taken_and_dropped(patch):
    def of_item(real, item):
        each = real(item)
        return replace(each, agent_id="nobody") if isinstance(each, r.SubagentHalted) else each

    around(patch, mail, "of_item", of_item)


@caught_by("web.stream")
def reader_that_reconnects_sees_an_event_again(patch):
    around(patch, Chat, "events", lambda real, chat, after: real(chat, str(max(int(after) - 1, 0))))
