"""The tool with which a child asks its parent."""

from retinue.delegation import wording
from retinue.runs.context import awaiting, current_run
from retinue.tools.functions import ToolError


async def ask_parent(question: str) -> str:
    """Ask the agent that gave you this job, and wait for its answer.

    Use it when you cannot go on without a decision or a fact that only it has. It sees nothing of
    your work, so make the question complete in itself.
    """
    run = current_run()
    if run is None or run.agent_id is None:
        raise ToolError(wording.NO_PARENT)
    with awaiting((), person=False):
        outcome = await run.ask_parent(question)
    if outcome.content is None:
        raise ToolError(wording.no_answer(outcome.action, outcome.reason))
    return str(outcome.content["answer"])
