import pytest

from support.agent_files import agent_of, problem_of

pytestmark = pytest.mark.guarantee("catalog.frontmatter")

VALID, BROKEN = "description: Does a job.", "description: Use when: always"
both_readers = pytest.mark.parametrize("description", [VALID, BROKEN])


@pytest.mark.parametrize(
    "text",
    [
        *("Fixes issue #12", "yes", "null", "1.10", "2024-01-02", "#1 at tides", "Uses the # sign", "[WIP]"),
        *(
            "[WIP] reviews",
            "{topic}",
            "!important work",
            "&co reports",
            "*Bold* moves",
            "@mentions",
            "100% sure",
        ),
        *(
            '"Quoted" start',
            "It's `code`: yes",
            "🌊 潮 issue #12",
            "> 3 files",
            "- a dash",
            "Pasted\u2028note: text",
        ),
    ],
)
@pytest.mark.parametrize("other", ["emoji: 🌊é", "color: a: b"])
def test_a_description_stays_text(tmp_path, text, other):
    agent = agent_of(tmp_path, f"{other}\ndescription: {text}\n# a remark\ntools: Read")
    assert (agent.description, agent.tools) == (text, ("read_file",))


@both_readers
def test_comments_and_names(tmp_path, description):
    agent = agent_of(tmp_path, f"name: tide # short\n{description}  # revise\nmodel: opus # dear")
    assert (agent.name, agent.model) == ("tide", "opus")
    assert agent.description == description.removeprefix("description: ")
    assert agent_of(tmp_path, f"name: Agent #1\n{description}").name == "Agent #1"
    assert agent_of(tmp_path, f"name: 007\n{description}").name == "007"
    assert agent_of(tmp_path, description).name == "helper"


@pytest.mark.parametrize("header", ["name: a", "description:", 'description: " "', "", "just words", "- a"])
def test_no_description_is_a_problem(tmp_path, header):
    assert "no description" in problem_of(tmp_path, header)


@both_readers
def test_every_key_is_kept_and_unused_ones_are_listed(tmp_path, description):
    agent = agent_of(tmp_path, f"{description}\ncolor: blue\ntools: Read\nodd: [a]\nhooks:\n  tools: Bash")
    assert agent.ignored_keys == ("color", "odd")
    assert (agent.frontmatter["odd"], agent.frontmatter["hooks"]) == (["a"], {"tools": "Bash"})
    assert agent.tools == ("read_file",)


@both_readers
@pytest.mark.parametrize(
    ("lines", "turns", "background", "ignored"),
    [
        ("maxTurns: 7\nbackground: true", 7, True, ()),
        ("max_turns: '7'\nBackground: \"True\"", 7, True, ()),
        ("maxTurns: 12 # enough\nbackground: 'false'", 12, False, ()),
        ("maxTurns: many\nbackground: maybe", None, False, ("maxTurns", "background")),
        ("maxTurns: 0", None, False, ("maxTurns",)),
    ],
)
def test_turns_and_background(tmp_path, description, lines, turns, background, ignored):
    agent = agent_of(tmp_path, f"{description}\n{lines}")
    assert (agent.max_turns, agent.background, agent.ignored_keys) == (turns, background, ignored)


def test_keys_in_an_example_belong_to_the_example(tmp_path):
    example = "<example>\nname: Bo\nmodel: a kite\ntools: Bash\n</example>"
    agent = agent_of(tmp_path, f"{BROKEN}\n{example}\ntools: Read\nmodel: haiku")
    assert (agent.name, agent.model, agent.tools) == ("helper", "haiku", ("read_file",))
    assert agent.description.endswith(example)


@both_readers
@pytest.mark.parametrize(
    "line",
    [
        *("Tools: Read", "TOOLS: read", "tools:Read", "tools : Read", '"tools": Read', "**Tools:** Read"),
        *("tools = ['Read']", "tools\uff1aRead", "tools:\tRead", "tools:\n\t- Read", "tools:\n  * Read"),
        *("tools: [Read", "tools: \u201cRead\u201d", "tools: `Read`", "tools: >\n  Read", "tools: Read,"),
        *("allowed-tools: Read", "tools:\nallowedTools: Read", "tools: Read\ntools: Read, Bash"),
        *("tools: Read\ntools: '*'", "tools:\n  # Bash\n  - Read", "tools: Read\nnever: Write, Bash"),
        *("tools: Read\n\nOthers have:\n- Bash\n- Write", "tools: {read: true, bash: false}"),
        *("tools:\n  read: true\n  write: false", "tools:Read, Bash(git: *)", "tools: &mine Read"),
    ],
)
def test_a_restriction_survives_its_spelling(tmp_path, description, line):
    assert agent_of(tmp_path, f"{description}\n{line}").tools == ("read_file",)


@pytest.mark.parametrize(
    "header",
    [
        "description: 'Tis good\ntools: Read\nfor: the users'",
        f"base: &base\n  tools: Read\n<<: *base\n{VALID}",
        f"mine: &mine [Read]\ntools: *mine\n{VALID}",
        '{"description": "Does a job.", "tools": ["Read"]}',
        f"  {BROKEN}\n  tools: Read",
        f"{BROKEN} <example>\ntools: Read\n</example>",
    ],
)
def test_a_restriction_survives_its_surroundings(tmp_path, header):
    assert agent_of(tmp_path, header).tools == ("read_file",)


@pytest.mark.parametrize(
    ("header", "reason"),
    [
        (f"{VALID}\n  tools: Read", "indented"),
        (f"{VALID}\nmodel: opus\n disallowedTools:\n  - Bash", "indented"),
        (f"{VALID}\n- tools: Read", "indented"),
        (f"{VALID}\ntools Read, Grep", "lacks its colon"),
        (f"{VALID}\n---\ntools: []", "after the closing"),
        (f"{VALID}\ntools:\n  - Read\n  disallowedTools: Read", "indented"),
        (f"{VALID}\n---\nMore words.\ntools: Read", "after the closing"),
        (f"{VALID}\n---\n\nMore words.\ntools: Read\n\nmodel: opus", "after the closing"),
        (f"{VALID}\n---\n---\ntools: Read", "after the closing"),
        (f"base: &base\n  tools: Read\n<<: *base\n{BROKEN}", "merge key"),
    ],
)
def test_a_misplaced_restriction_is_a_problem(tmp_path, header, reason):
    assert reason in problem_of(tmp_path, header)


@pytest.mark.parametrize(
    "body",
    [
        "Tools: use Read first.\n\nThen answer.",
        "Tools: use Read first.\n\n---\n\nThen answer.",
        "Write this:\n```yaml\ntools: Read\n---\n```",
        "Write this:\n\n---\ntools: Read\n---",
    ],
)
def test_a_body_may_speak_of_tools(tmp_path, body):
    agent = agent_of(tmp_path, VALID, body)
    assert (agent.tools, agent.body) == (None, body)


@both_readers
def test_a_misspelt_restriction_is_listed(tmp_path, description):
    assert agent_of(tmp_path, f"{description}\ntool: Read").ignored_keys == ("tool",)
