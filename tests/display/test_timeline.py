"""What the timeline and `show --agent` make of records, which here come from no file."""

import re

import pytest

from retinue.display import dialogue, timeline

from support.past import called, denied, returned, settled, spawned, tree, turn

BASH = called(c=("bash", {"command": "make"}))
ASKED = "prompt", {"id": "p", "call-id": "c", "tool": "bash", "arguments": "{}"}
STORY = turn(
    ("preamble", {"facts": {"date": "unseen"}}),
    ("summary", {"before": 1, "text": "So far, so good", "head": "unseen"}),
    BASH,
    ASKED,
    ("run-suspended", {"detail": "a deploy"}),
    ("prompt-answered", {"id": "p", "reply": "once"}),
    ("run-resumed", {"run-id": "r"}),
    ("tool-started", {"call-id": "c"}),
    returned("c", "no rule\n[1.0s] Reply\x1b[2J", is_error=True),
    ("shrunk", {"before": 3, "messages": []}),
)


def words_of(page):
    return " ".join(re.sub(r"<style>.*?</style>|<[^>]*>", " ", page, flags=re.DOTALL).split())


def top_of(recording):
    return words_of(timeline.page(recording, "s").split('class="legend')[0])


def as_lines(node, recording):
    return [line for line in "\n".join(dialogue.as_text(node, recording.now)).splitlines() if line]


def test_an_agent_s_conversation_has_its_calls_results_and_marks():
    recording = tree(main=STORY)

    assert as_lines(recording.root, recording) == [
        "main: done (11.0s)",
        "== Turn 1 ==",
        "[0ms] Prompt",
        "    Work",
        "[2.0s] Summarised the first 1 messages",
        "    So far, so good",
        "[3.0s] Call bash",
        '    {"command": "make"}',
        "  Error after 1.0s",
        "    no rule",
        r"    [1.0s] Reply\x1b[2J",
        "[4.0s] Asked you to approve bash",
        "    {}",
        "[5.0s] Suspended",
        "    a deploy",
        "[6.0s] You allowed it once",
        "[7.0s] Resumed after 2.0s",
        "[10.0s] Shrank the long results in the first 3 messages",
        "[11.0s] Reply",
        "    Fine",
    ]
    page = timeline.page(recording, "s")
    for words in ("bash make", "no rule", "So far, so good", "You allowed it once", "Resumed after 2.0s"):
        assert words in page
    assert "unseen" not in page


def test_an_unfinished_run_says_what_it_waits_for():
    assert tree(main=STORY[:6], live=True).root.activity == "for you: bash"
    suspended = tree(main=STORY[:8])
    assert (suspended.root.status, suspended.root.trouble) == ("suspended", "")
    assert tree(main=STORY[:9]).root.status == "interrupted"


def test_the_page_leads_with_its_problems_and_each_links_to_its_place():
    leaves = {f"{parent}{n}": turn() for parent in "ab" for n in range(14)}
    leaves["b3"] = turn(outcome="failed", reason="error", detail="out of cheese")
    leaves["a5"] = turn(BASH, returned("c", "Not today", is_error=True))
    middles = {parent: turn(*(spawned(f"{parent}{n}") for n in range(14))) for parent in "ab"}
    top = turn(spawned("a"), spawned("b"), denied("a5", "bash", {"command": "make"}), answer="All is well")
    recording = tree(main=top, **middles, **leaves)

    page = timeline.page(recording, "s")

    assert "done, with failures in 1 agent" in top_of(recording)
    assert "2 problems b3 failed : out of cheese a5 was denied bash make : Not today" in top_of(recording)
    assert re.findall(r'<li><a href="#([^"]*)"', page) == ["main/b/b3", "main/a/a5:1"]
    assert 'id="main/b/b3"' in page and 'id="main/a/a5:1"' in page
    assert re.findall(r'class="subtree" id="[^"]*"( open)?', page) == [" open", "", " open"]
    assert "14 agents below 1 agent had failures" in words_of(page) and "True" not in page


def test_a_crash_is_marked_in_every_agent_that_it_stopped_and_is_not_counted():
    start, end = turn(called(c=("agent", {})), spawned("w", "c"))[:4], turn()[-2:]
    main = [*start, (3600, "run-resumed", {"run-id": "r"})]
    main += [(3604, *line) for line in (settled("w", "c"), returned("c"), *end)]
    child = [(5, *line) for line in (*turn()[:2], BASH)]
    child += [(3601, "run-resumed", {"run-id": "r"}), *((3603, *line) for line in (returned("c"), *end))]

    recording = tree(main=main, w=child)

    for node, result in zip(recording.root.walk(), ("Result after 5.0s", "Result after 2.0s"), strict=True):
        story = "\n".join(as_lines(node, recording))
        assert result in story and "Stopped, as its process died" in story and "Resumed after 59m5" in story
    assert "8.0s 2 agents stopped and resumed 1 time; the 59m55s between are not counted" in top_of(recording)


def test_each_prompt_has_its_own_answer_and_a_rewound_one_says_so():
    rewind = "rewind", {"to": 2, "turns": 1}
    main = [*turn(prompt="One?", answer="1"), *turn(prompt="Two?", answer="2"), rewind]
    main += turn(prompt="Three?", answer="", outcome="cancelled")

    assert "One? 1 Taken back Two? 2 Three? It was stopped before its final answer." in top_of(
        tree(main=main)
    )


def test_an_agent_that_was_stopped_at_a_prompt_was_not_denied():
    withdrawn = "prompt-answered", {"id": "p", "reply": "withdrawn"}
    main = turn(BASH, ASKED, withdrawn, returned("c", "It never ran", is_error=True), outcome="cancelled")
    words = words_of(timeline.page(tree(main=main), "s"))
    assert "Stopped before you answered" in words and "denied" not in words and "problem" not in words


@pytest.mark.parametrize(("second", "shown"), [({"cost": 2}, "done $3.50 "), ({}, "done at least $1.50, as")])
def test_a_part_of_the_cost_is_marked_as_a_part(second, shown):
    main = turn(spawned("w"), ("spend", {"spent": {"input-tokens": 5, "cost": 1.5}}))
    assert shown in top_of(tree(main=main, w=turn(("spend", {"spent": {"input-tokens": 5, **second}}))))


def test_each_call_has_its_own_duration_and_links_to_its_child_and_back():
    calls = called(a=("agent", {"prompt": "Look"}), b=("agent", {}), c=("bash", {}))
    ends = [(6, *settled("x", "a")), (30, *settled("y", "b")), (30, *returned("a")), (30, *returned("b"))]
    main = turn(calls, spawned("x", "a"), spawned("y", "b"), *ends, (33, *returned("c")))[:-2]
    recording = tree(main=[*main, *((34, *line) for line in turn()[-2:])])

    page = timeline.page(recording, "s")

    assert re.findall(r"Result after (.*)", "\n".join(as_lines(recording.root, recording))) == [
        "2.0s",
        "25.0s",
        "3.0s",
    ]
    assert re.search(
        r'id="main:1"><p>Started <a href="#main/x">x</a></p>\s*<dl><dt>prompt</dt><dd[^>]*>Look<', page
    )
    assert 'id="main/x"><p class="entry">Started by <a href="#main:1">main</a>' in page


def test_the_page_grows_no_faster_than_the_transcript():
    def size(turns):
        main, children = [], {}
        for n in range(turns):
            main += [(100 * n + at, *line) for at, line in enumerate(turn(spawned(f"w{n}")))]
            children[f"w{n}"] = [(100 * n + 2 + at / 4, *line) for at, line in enumerate(turn())]
        return len(timeline.page(tree(main=main, **children), "s"))

    assert size(500) < 10 * size(50)
