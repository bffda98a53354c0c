"""From events to rows and lines."""

import io
import unicodedata

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from rich.cells import cell_len

from retinue import protocol as p
from retinue.display import forms, rows, text
from retinue.display.following import DELEGATING_TOOLS, Follower
from retinue.display.progress import Progress

BIDI = "\u061c\u200e\u200f\u202a\u202b\u202c\u202d\u202e\u2066\u2067\u2068\u2069"
NASTY = st.text(st.characters() | st.sampled_from(f"\x1b\x9b\r\n\x07[]{BIDI}\ud800"), max_size=30)


def changed(name, state, label=None, **more):
    return p.AgentChanged(name, "type", label, "call", state, **more)


def inside(name, event):
    return p.Subagent(name, "type", None, "call", event)


def drawn(follower, now=0.0, **size):
    return [row.plain for row in rows.draw(follower.root, now, **{"width": 100, **size})]


def is_inert(shown):
    return not any(unicodedata.category(char) in ("Cc", "Cs") or char in BIDI for char in shown)


@pytest.mark.parametrize(("seconds", "lines"), [(2.0, 0), (11.0, 1)])
def test_retries_of_the_first_request_are_shown_only_once_they_take_long(seconds, lines):
    now, progress = 0.0, Progress(stream := io.StringIO())
    progress.follower = Follower(lambda: now)
    now = seconds
    for event in [p.RequestStarted("m"), p.RequestEnded("refused")] * 3:
        progress.take(event)
    assert stream.getvalue().count("retrying: refused") == lines


def test_a_child_goes_through_its_states():
    follower = Follower(lambda: 0.0)
    story = [
        (changed("a-1", "starting"), "starting", ""),
        (changed("a-1", "working"), "working", ""),
        (inside("a-1", p.RequestStarted("m")), "working", "thinking"),
        (inside("a-1", p.RequestEnded("429")), "working", "retrying: 429"),
        (inside("a-1", p.ToolStarted("1", "bash", '{"command": "ls"}')), "working", "bash ls"),
        (inside("a-1", p.StateChanged("waiting")), "waiting", "for you: bash ls"),
        (inside("a-1", p.StateChanged("working")), "working", "bash ls"),
        (changed("a-1", "asking", text="Which?"), "asking", "Which?"),
        (inside("a-1", p.StateChanged("waiting")), "asking", "Which?"),
        (changed("a-1", "working"), "working", ""),
        (inside("a-1", p.RunEnded("failed", reason="max-rounds")), "draining", "max-rounds"),
        (changed("a-1", "wedged"), "wedged", "max-rounds"),
        (changed("a-1", "done"), "failed", "max-rounds"),
        (changed("a-1", "working"), "working", ""),
        (changed("a-1", "done", outcome="completed"), "done", ""),
    ]
    for event, status, activity in story:
        node, _ = follower.take(event)
        assert (node.name, node.status, node.activity) == ("a-1", status, activity), event
    assert len(node.spans) == 2


def test_each_row_has_its_own_spend_and_the_total_adds_them():
    now = 0.0
    follower = Follower(lambda: now)
    follower.take(p.Usage(p.Spent(input_tokens=1000, output_tokens=200, cost=0.5)))
    now = 1.0
    follower.take(changed("a-1", "working", "Review"))
    follower.take(inside("a-1", inside("b-2", p.Usage(p.Spent(input_tokens=34, cost=0.75)))))
    now = 3.0
    follower.take(inside("a-1", changed("b-2", "done", outcome="completed")))

    assert drawn(follower, now=75.0) == [
        "agent      state      time  tokens     cost",
        "main       working   1m15s    1.2k  $0.5000",
        "└─ a-1     working   1m14s                   Review",
        "   └─ b-2  done       2.0s      34  $0.7500",
        "total                1m15s    1.2k    $1.25  3 agents",
    ]


@pytest.mark.parametrize(("width", "height"), [(80, 21), (50, 8)])
def test_of_a_hundred_children_those_that_need_attention_are_shown(width, height):
    follower = Follower(lambda: 0.0)
    for number in range(1, 101):
        follower.take(changed(f"general-purpose-{number}", "working", "日本語" * 30))
    for number in range(1, 51):
        follower.take(changed(f"general-purpose-{number}", "done", outcome="completed"))
    follower.take(inside("general-purpose-99", changed("deep-101", "asking", text="Which?")))

    shown = drawn(follower, width=width, height=height)

    assert len(shown) == min(height, 15) and max(map(cell_len, shown)) <= width
    assert "-99" in shown[-4] and "deep-101" in shown[-3] and "asking" in shown[-3]
    assert "-51" in shown[2]
    assert shown[-2].endswith("░ 0 queued, 51 working, 50 done, 0 failed")


def test_a_fan_out_is_a_bar_and_counts_with_what_map_has_yet_to_start():
    follower = Follower(lambda: 0.0)
    follower.take(p.Backlog(waiting=996, reused=1000))
    follower.take(changed("a-1", "queued"))
    follower.take(changed("a-2", "working"))
    follower.take(changed("a-3", "done", outcome="completed"))
    follower.take(changed("a-4", "done", outcome="failed"))

    _, _, working, failed, bar, _ = drawn(follower, width=160, height=50, unseen=follower.unseen)

    assert "a-2" in working and "a-4" in failed
    assert bar == "█" * 10 + "░" * 10 + " 997 queued, 1 working, 1,001 done, 1 failed"


@given(NASTY)
def test_nothing_that_a_model_says_is_obeyed(said):
    assume(said not in DELEGATING_TOOLS)  # their calls get no line of their own
    stream = io.StringIO()
    progress = Progress(stream)
    for event in (
        changed(said, "working", said),
        inside(said, p.ToolStarted("1", said, said)),
        inside(said, p.ToolEnded("1", said, said, True)),
        changed(said, "asking", text=said),
        p.Log("error", said),
    ):
        progress.take(event)

    lines = stream.getvalue().split("\n")
    assert len(lines) == 6 and all(map(is_inert, lines))
    assert all(map(is_inert, drawn(progress.follower)))
    assert is_inert(text.inert(said).replace("\n", "").replace("\t", ""))


def test_ordinary_text_is_left_alone_but_a_prompt_reveals_what_is_invisible():
    family = "👩\u200d👧 שלום\n\tمی\u200cشود [bold]"
    assert text.inert(family) == family
    assert text.revealed("rm\u200b -r\U000e0041") == r"rm\u200b -r\U000e0041"


@pytest.mark.parametrize(
    ("field", "typed", "value"),
    [
        ({"type": "string"}, "12", "12"),
        ({"type": "number"}, "1.5", 1.5),
        ({"type": "boolean"}, "No", False),
        ({"type": "string", "oneOf": [{"const": "r", "title": "Red"}]}, "red", "r"),
        ({"type": "array", "items": {"enum": ["a", "b"]}}, "A, b", ["a", "b"]),
    ],
)
def test_a_typed_line_becomes_a_fields_value(field, typed, value):
    assert forms.value(typed, field) == value


@pytest.mark.parametrize(
    ("field", "typed"),
    [({"type": "number"}, "NaN"), ({"type": "integer", "maximum": 3}, "4"), ({"enum": ["a"]}, "b")],
)
def test_a_line_that_does_not_fit_is_refused(field, typed):
    with pytest.raises(ValueError):
        forms.value(typed, field)


@pytest.mark.parametrize("start", ["pr-review-toolkit:", "acme-platform-backend-services-"])
def test_long_names_keep_what_tells_them_apart(start):
    follower = Follower(lambda: 0.0)
    kinds = ["code-reviewer", "code-simplifier", "silent-failure-hunter", "type-design-analyzer"]
    for number, kind in enumerate(kinds, 10_001):
        follower.take(changed(f"{start}{kind}-{number}", "working"))

    names = [row.split()[1] for row in drawn(follower, width=80)[2:-1]]

    assert names == [
        "…reviewer-10001",
        "…simplifier-10002",
        "…silent-failure-hunter-10003",
        "…type-design-analyzer-10004",
    ]
