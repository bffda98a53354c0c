"""Whether a reply without calls ends the run. If not, a notice sends the model back to work."""

import msgspec

from retinue.agent_loop import replies, wording
from retinue.agent_loop.conversation import LoopConversation
from retinue.protocol import Message, RunResult
from retinue.protocol.text import one_line
from retinue.runs import hooks
from retinue.runs.answer_format import AnswerFormat
from retinue.runs.calls import LimitReached
from retinue.runs.ending import review_answer

_MAX_ROOT_SENT_BACK = 8


def remind_of_children(conversation: LoopConversation) -> bool:
    """Sends the model back once, if it has replied to a message that cut short its wait for children.

    With no bus nothing brings their answers, and the end of the run would stop them.
    """
    history, bus = conversation.history, conversation.run.bus
    is_steered = len(history.window.request) > 1
    if not is_steered or (bus and bus.used) or conversation.count_notices("still-running", in_a_row=False):
        return False
    children = [each for each in history.children.by_key.values() if each.run == history.runs]
    unheard = [each.agent_id for each in children if not (each.delivered or each.halted)]
    if unheard:
        conversation.add_notice("still-running", wording.still_running(one_line(", ".join(unheard), 2000)))
    return bool(unheard)


def checked(
    conversation: LoopConversation, last: Message, result: RunResult, form: AnswerFormat | None
) -> RunResult | None:
    """Gives the result, or None if the answer is empty or of the wrong type and the model may try again."""
    state = conversation.history.run
    if not (last.content.strip() or (state and state.text_is_cut)):
        if state and state.replied and replies.ask_again(conversation, "empty", wording.EMPTY, 2):
            return None
        result = msgspec.structs.replace(result, text="")  # an earlier remark is no report
    if form is None or (result := form.check(result)).outcome == "completed":
        return result
    if conversation.count_notices("correction", in_a_row=False) >= form.retries:
        raise LimitReached("invalid-answer", result.detail or "")
    conversation.add_notice("correction", form.correction(result.detail or ""))
    return None


async def reviewed(conversation: LoopConversation, result: RunResult) -> RunResult | None:
    """Gives the result as the hooks leave it, or None if they refuse it or a message has come meanwhile."""
    run, sent_back = conversation.run, conversation.count_notices("sent-back", in_a_row=False)
    if run.link:
        ruling = await review_answer(run, result, sent_back)
    else:
        refusal = await hooks.before_answer(run, result, may_go_on=sent_back < _MAX_ROOT_SENT_BACK)
        if conversation.history.inbox and not refusal:
            return None
        ruling = refusal or result
    if isinstance(ruling, hooks.Deny):
        conversation.add_notice("sent-back", wording.sent_back(ruling.reason))
        return None
    return ruling
