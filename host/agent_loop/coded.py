"""A run of an agent whose body is a function. Each prompt is one call of it, and no model is asked."""

from collections.abc import Callable

from retinue.agent_loop.additions import prepare_request
from retinue.agent_loop.conversation import LoopConversation
from retinue.agent_loop.recovery import settle_left_behind
from retinue.agent_loop.wording import PROMPT_BLOCKED
from retinue.protocol import Message, RunResult
from retinue.runs.answer_format import AnswerFormat
from retinue.runs.calls import check_not_stopped
from retinue.runs.parts import Workflow
from retinue.runs.results import NO_PROMPT
from retinue.runs.run import checked_result, run_of
from retinue.tools.results import as_result


async def answer_prompts(
    conversation: LoopConversation, form: AnswerFormat | None, new_workflow: Callable[[], Workflow]
) -> RunResult:
    """Calls the function for each prompt. A message that comes meanwhile waits until it has answered."""
    history, state = conversation.history, conversation.history.run
    assert state is not None
    result = RunResult("completed", state.text)
    while True:
        is_answered = conversation.last is not None and conversation.last.role == "assistant"
        if history.inbox and (is_answered or not (state.prompted or state.opened.tries_again)):
            conversation.read_inbox(most=1)
        elif is_answered:
            return form.check(result) if form else result
        if not history.window.request:
            return NO_PROMPT
        await prepare_request(conversation)
        if history.window.request[-1][1] == PROMPT_BLOCKED:
            conversation.add(Message("assistant", result.text))
            continue
        workflow = new_workflow()
        result = await _call(conversation, workflow)
        if (result := form.check(result) if form else result).outcome != "completed":
            return result
        workflow.complete()
        conversation.add(Message("assistant", result.text))


async def _call(conversation: LoopConversation, workflow: Workflow) -> RunResult:
    run, code = conversation.run, conversation.settings.code
    assert code is not None
    await run.save()  # it may have effects of its own, so its start is stored first
    try:
        await workflow.load()  # now, or a slow store would use up the code's own timeouts
        answer = await code(run_of(run), conversation.history.window.request[-1][1])
    finally:
        workflow.close()
        conversation.close_side_calls()
        if not run.cancel_scope.stopped:
            await settle_left_behind(run)
    check_not_stopped(run)
    is_data = not (answer is None or isinstance(answer, RunResult))
    return checked_result(as_result("the agent's code", answer)[0] if is_data else answer)
