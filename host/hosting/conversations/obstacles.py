"""What keeps a conversation from running in this process."""

import fnmatch

from retinue.hosting.member import Member
from retinue.hosting.small_wording import BACKGROUND
from retinue.protocol.names import ASK_USER, DELEGATING, READ_OVERFLOW
from retinue.transcript.history import History
from retinue.transcript.waiting import at_work

MOST_STALLS = 3
_ALWAYS_THERE = (*DELEGATING, ASK_USER, READ_OVERFLOW, BACKGROUND)


def poison(history: History) -> str | None:
    """Why it is not to be taken up unless someone asks for it by name."""
    if history.blocked and history.blocked.lasting:
        return history.blocked.reason
    if history.open_run and history.open_run.stalls >= MOST_STALLS:
        return (
            f"it was taken up {MOST_STALLS} times without getting further, so it may be what ends its process"
        )
    return None


async def lacking_to_go_on(root: Member, has_output: bool) -> list[str]:
    """What the unfinished run needs, and this host does not have."""
    history, roster = root.transcript.history, root.tree.setup.roster
    terms = history.open_run.opened if history.open_run else next(iter(history.inbox.values()), None)
    lacking = ["the type of its answer, as output"] if terms and terms.validates and not has_output else []
    histories = [own.history for _, own in at_work(root.transcript)]
    kinds = {
        child.terms.agent_type
        for each in histories
        for child in each.children.unsettled()
        if child.terms and not child.halted
    }
    lacking += [f"the agent type {kind!r}" for kind in sorted(kinds) if roster.find(kind) is None]
    tools = {
        (call.cleared or call.call).name
        for each in histories
        for call in each.open_calls()
        if not (call.made_up or call.deferred)
    }
    if tools := tools.difference(_ALWAYS_THERE):
        for pattern in await root.tree.tool_names(root.project_tools(None)):
            tools.difference_update(fnmatch.filter(tools, pattern))
        lacking += [f"the tool {name!r}" for name in sorted(tools)]
    return lacking
