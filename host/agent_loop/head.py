"""The first message of a shortened conversation: it stands for what has gone, and holds what must stay.

Sizes are in characters, and `room` is what the instructions and tools leave of the model's window.
"""

from collections.abc import Iterator

from retinue.agent_loop import wording
from retinue.agent_loop.long_texts import LongTexts
from retinue.agent_loop.recovery import kept_worktree
from retinue.protocol import records as r
from retinue.protocol.chat import arguments_of
from retinue.protocol.names import SKILL
from retinue.protocol.text import one_line
from retinue.transcript.children import Children
from retinue.transcript.history import History

# Shares of the room. A request that is too long to show whole is cut to the second.
_WHOLE_REQUEST, _CUT_REQUEST = 0.85, 0.5
_SKILLS, _SKILLS_AND_REQUEST = 0.4, 0.7
OPEN_WORK = 0.15
_FINISHED_LISTED = 20


def write_head(
    history: History, long_texts: LongTexts, base: int, summary: str, aside: r.SetAside, room: float
) -> str:
    """Writes what stands for the messages before `base`. It is empty if there is nothing to say."""
    lines = _open_work(history.children, all_of_it=base > 0)
    if not (base or lines):
        return ""
    parts = [wording.SHORTENED, summary and wording.summary(summary)]
    if aside.place:
        parts.append(wording.set_aside(aside.place, is_summarised=not aside.unsummarised))
    parts.append(aside.unread)
    parts += [
        wording.skill_in_use(skill.text) for skill in skills_in_use(history, room) if skill.index < base
    ]
    if base and history.told:
        parts.append(wording.changed_facts(history.told.values()))
    if request := [text for index, text in history.window.request if index < base]:
        text = wording.current_request(request)
        if len(text) > room * _WHOLE_REQUEST:
            most = int(room * _CUT_REQUEST)
            text = long_texts.excerpt(text, most, tail=most // 2)
        parts.append(text)
    if lines:
        left = max(room * OPEN_WORK, 1000)
        listed = [line for line in lines if (left := left - len(line)) > 0] or lines[:1]
        parts.append(wording.open_work(listed, len(lines) - len(listed)))
    return "\n\n".join(filter(None, parts))


def skills_in_use(history: History, room: float) -> list[r.LoadedSkill]:
    """Lists the skills that are kept whole: the newest that fit, each as it was last loaded."""
    window = history.window
    left = min(room * _SKILLS, room * _SKILLS_AND_REQUEST - sum(len(text) for _, text in window.request))
    kept: dict[str, r.LoadedSkill] = {}
    for skill in reversed([*window.aside.skills, *_loaded_skills(window)]):
        if skill.text not in kept and len(skill.text) <= left:
            kept[skill.text], left = skill, left - len(skill.text)
    return list(reversed(kept.values()))


def _loaded_skills(window: r.Window) -> Iterator[r.LoadedSkill]:
    """Finds the skills among the results. A call that names a `file` loads no skill, only that file."""
    loading: set[str | None] = set()
    for index, message in enumerate(window.messages, window.base):
        if message.tool_calls:
            calls = (call for call in message.tool_calls if call.name == SKILL)
            loading = {call.id for call in calls if not arguments_of(call).get("file")}
        elif message.tool_call_id in loading and not message.is_error:
            yield r.LoadedSkill(index, message.content)


def _open_work(children: Children, *, all_of_it: bool) -> list[str]:
    """Lists the children, most pressing first. Only after a summary must that be `all_of_it`."""
    asking, running, kept = [], [], []
    finished: list[str] = []
    for child in reversed(children.by_key.values()):
        if child.settled and child is not children.get(child.agent_id):  # it has been continued since
            continue
        name = child.terms.name if child.terms else None
        if child.settled is None and child.asked and child.asked.shown and not child.asked.answer:
            asking.append(wording.asking(child.agent_id, one_line(child.asked.question.message, 600)))
        elif child.settled is None:
            running.append(wording.running(child.agent_id, child.task))
        elif worktree := kept_worktree(child):
            kept.append(wording.finished(child.agent_id, name, child.task, worktree))
        elif child.terms and len(finished) < _FINISHED_LISTED:
            finished.append(wording.finished(child.agent_id, name, child.task, None))
    return [*asking, *running, *kept, *finished] if all_of_it or asking or kept else []
