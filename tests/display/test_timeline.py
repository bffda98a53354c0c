"""What the timeline and `show --agent` make of records, which here come from no file."""

import re

import msgspec
import pytest

from retinue.display import dialogue, timeline
from retinue.display.recorded import read_tree
from retinue.protocol import Message, ToolCall
from retinue.protocol.records import Record


def tree(live=False, **logs):
    """Each log is `(type, payload)` pairs. They are a second apart, unless a pair has its time in front."""

    def records_of(lineage):
        lines = enumerate(logs.get(lineage[-1].agent_id if lineage else "main", ()), 1)
        return [Record(1, n, *(n, *line)[-3:-1], msgspec.to_builtins(line[-1])) for n, line in lines]

    return read_tree(records_of, live=live)


def said(role, content="", **more):
    return "message", {"message": Message(role, content, **more)}


def spawned(name):
    return "subagent-spawned", {"agent-id": name, "agent-type": "w", "prompt": "Work", "child-path": ""}


def turn(*middle, answer="Fine", outcome="completed", **end):
    start = ("run-started", {"run-id": "r"}), said("user", "Work")
    return [*start, *middle, said("assistant", answer), ("run-ended", {"outcome": outcome, **end})]


BASH = said("assistant", tool_calls=(ToolCall("c", "bash", '{"command": "make"}'),))
STORY = turn(
    ("preamble", {"text": "unseen"}),
    ("summary", {"before": 8, "text": "So far, so good", "spent": {"input-tokens": 40}}),
    BASH,
    ("prompt", {"id": "p", "call-id": "c", "tool": "bash", "arguments": "{}"}),
    ("run-suspended", {"detail": "a deploy"}),
    ("prompt-answered", {"id": "p", "reply": "once"}),
    ("run-resumed", {"run-id": "r"}),
    ("tool-started", {"call-id": "unseen"}),
    said("tool", "no rule\n[1.0s] Reply\x1b[2J", tool_call_id="c", is_error=True),
    ("shrunk", {"before": 3}),
    ("rewind", {"to": 2, "turns": 2}),
)


def test_an_agent_s_conversation_has_its_calls_results_and_marks():
    recording = tree(main=STORY)

    lines = [line for line in "\n".join(dialogue.as_text(recording.root, 0)).splitlines() if line]

    assert lines == [
        "main: done (12.0s, 40 tokens)",
        "== Turn 1 ==",
        "[1.0s] Prompt",
        "    Work",
        "[3.0s] Summarised the first 8 messages",
        "    So far, so good",
        "[4.0s] Call bash",
        '    {"command": "make"}',
        "  Error after 6.0s",
        "    no rule",
        r"    [1.0s] Reply\x1b[2J",
        "[5.0s] Asked you to approve bash",
        "    {}",
        "[6.0s] Suspended",
        "    a deploy",
        "[7.0s] You allowed it once",
        "[8.0s] Resumed",
        "[11.0s] Shrank the long results in the first 3 messages",
        "[12.0s] Took back the last 2 turns",
        "[13.0s] Reply",
        "    Fine",
    ]
    page = timeline.page(recording, "s")
    for words in (
        "bash make",
        "no rule",
        "1 tool error",
        "So far, so good",
        "You allowed it once",
        "Resumed",
    ):
        assert words in page
    assert "unseen" not in page


def test_an_unfinished_run_says_what_it_waits_for():
    assert tree(main=STORY[:6], live=True).root.activity == "for you: bash"
    suspended = tree(main=STORY[:8])
    assert (suspended.root.status, suspended.root.trouble) == ("suspended", "")
    assert tree(main=STORY[:9]).root.status == "interrupted"


@pytest.mark.parametrize("payload", [{}, None, {"spent": "much", "turns": "few", "reply": []}])
def test_a_mark_may_lack_any_field(payload):
    kinds = ["summary", "shrunk", "rewind", "prompt", "prompt-answered", "run-suspended", "run-resumed"]
    recording = tree(main=turn(*((kind, payload) for kind in kinds)))
    assert timeline.page(recording, "s").count('class="entry is-mark') == len(kinds)


def test_the_page_leads_with_the_answer_the_failures_and_the_cost():
    leaves = {f"{parent}{n}": turn() for parent in "ab" for n in range(8)}
    leaves["b3"] = turn(outcome="failed", reason="error", detail="out of cheese")
    middles = {parent: turn(*(spawned(f"{parent}{n}") for n in range(8))) for parent in "ab"}
    top = turn(spawned("a"), spawned("b"), ("spend", {"spent": {"cost": 1.5}}), answer="All is well")

    lead, lanes = timeline.page(tree(main=top, **middles, **leaves), "s").split("<main")

    for words in ("done, with failures in 1 agent", "$1.50", "All is well", ">b3</a> out of cheese"):
        assert words in lead
    assert "status good" not in lead
    assert re.findall(r'class="subtree"( open)?', lanes) == [" open", "", " open"]


def test_the_page_grows_no_faster_than_the_transcript():
    def size(turns):
        main, children = [], {}
        for n in range(turns):
            main += [(100 * n + at, *line) for at, line in enumerate(turn(spawned(f"w{n}")))]
            children[f"w{n}"] = [(100 * n + 2 + at / 4, *line) for at, line in enumerate(turn())]
        return len(timeline.page(tree(main=main, **children), "s"))

    assert size(500) < 10 * size(50)
