"""What the hooks of settings files can do at each moment of a host's run."""

import json
import shlex
from pathlib import Path

import pytest

from retinue import Deny, Hooks, Host

from support.projects import Cast, agent, play, write
from support.setups import bash, failed, hook, read, settings, warnings_of
from support.tool_calls import put

pytestmark = pytest.mark.guarantee("hook.parity")


@pytest.fixture
def root(tmp_path):
    put(tmp_path, {"project/a.txt": "KEY=hunter2\n"})
    return tmp_path / "project"


def own_hooks(*hooks):
    settings(Path.home(), hooks={event: groups for each in hooks for event, groups in each.items()})


def prints(specific=None, **output):
    return f"echo {shlex.quote(json.dumps({'hookSpecificOutput': specific, **output}))}"


def heard(model):
    return "\n".join(message.content for message in model.requests[-1].messages[1:])


ASKS = hook(
    "PreToolUse", prints({"permissionDecision": "ask", "permissionDecisionReason": "Risky."}), "Write"
)


@pytest.mark.parametrize("answer", ["once", "always", "deny"])
async def test_a_hook_that_asks_leaves_each_call_to_the_person_whatever_is_allowed(root, answer):
    own_hooks(ASKS)
    shown, cast = [], Cast(agent("a"), a=[write("one"), write("two")])
    said = await warnings_of(cast, root, allow=["*"], on_permission=lambda each: shown.append(each) or answer)
    assert [each.rules for each in shown] == [(), ()] and all("Risky." in each for each in said) and said
    assert (root / "two").exists() == (answer != "deny")


async def test_a_hook_that_asks_overrides_no_refusal(root):
    own_hooks(ASKS)
    shown, cast = [], Cast([write("ruled"), write("hooked")])
    hooks = Hooks(before_tool=lambda call: Deny("No.") if "hooked" in call.arguments else None)
    await play(cast, root, deny=["Edit(ruled)"], hooks=hooks, on_permission=shown.append)
    assert failed(cast.results()) == [True, True] and not shown


async def test_what_a_hook_asked_about_still_waits_after_a_restart(root):
    own_hooks(ASKS)
    cast, session = Cast(write("one")), root.parent / "session.jsonl"
    for _ in range(2):
        host = Host(cast, root=root, allow=["*"], on_permission=lambda _: "later")
        async with host, host.conversation(session=session) as chat:
            run = chat.resume() if chat.messages else chat.run("go")
            async for event in run.events():
                if getattr(event, "state", None) == "waiting":
                    break
        assert not (root / "one").exists()


async def test_a_json_denial_counts_whatever_the_exit_code(root):
    own_hooks(hook("PreToolUse", prints({"permissionDecision": "deny"}) + "; exit 1"))
    await play(Cast(write("one")), root, allow=["*"])
    assert not (root / "one").exists()


@pytest.mark.parametrize("event", ["PreToolUse", "PostToolUse"])
async def test_continue_false_ends_the_whole_run(root, event):
    own_hooks(hook(event, prints(**{"continue": False, "stopReason": "Enough."}), "Write"))
    async with Host(Cast(agent("a"), a=[write("one"), write("two")]), root=root, allow=["*"]) as host:
        result = await host.run("go").result
    assert (result.outcome, result.reason, result.detail) == ("failed", "denied", "Enough.")
    assert (root / "one").exists() == (event == "PostToolUse") and not (root / "two").exists()


async def test_a_hook_replaces_a_result(root):
    own_hooks(hook("PostToolUse", prints({"updatedToolOutput": "KEY=***"})))
    await play(cast := Cast(read("a.txt")), root)
    assert cast.results()[0].content == "KEY=***"


@pytest.mark.parametrize("event", ["SessionStart", "UserPromptSubmit", "PreToolUse", "SubagentStart"])
async def test_added_context_reaches_the_one_agent_once(root, event):
    own_hooks(hook(event, prints({"additionalContext": "It is Tuesday."})))
    await play(cast := Cast(agent("a")), root)
    counts = [heard(cast[name]).count("It is Tuesday.") for name in ("go", "a")]
    assert counts == ([0, 1] if event == "SubagentStart" else [1, 0])


async def test_a_conversations_runs_have_one_session_id(root):
    own_hooks(hook("Stop", 'echo "$(cat)" >> ../seen'))
    async with Host(Cast("One.", "Two."), root=root) as host, host.conversation() as chat:
        await chat.run("go").result
        await chat.run("Again").result
    seen = map(json.loads, (root.parent / "seen").read_text().splitlines())
    assert [each["session_id"] for each in seen] == [chat.id] * 2


async def test_a_session_starts_once_and_again_when_it_is_resumed_or_summarised(root):
    own_hooks(hook("SessionStart", """grep -o '"source":"[a-z]*"' | tee -a ../sources"""))
    cast, session = Cast("One.", "Two.", "Three.", "Four."), root.parent / "session.jsonl"
    await play(cast, root, session=session)
    assert '"source":"startup"' in heard(cast.root)
    host = Host(cast, root=root, compact=lambda _: "Counting.")
    async with host, host.conversation(session=session) as chat:
        await chat.run("Again").result
        await chat.run("Again").result
        await chat.compact()
        await chat.run("Again").result
    sources = (root.parent / "sources").read_text().split()
    assert sources == [f'"source":"{each}"' for each in ("startup", "resume", "compact")]


@pytest.mark.parametrize("how", ["run", "send"])
@pytest.mark.parametrize(
    "blocks", ["echo 'No keys.' >&2; exit 2", prints(decision="block", reason="No keys.")]
)
async def test_a_blocked_prompt_never_reaches_the_model(root, how, blocks):
    own_hooks(hook("UserPromptSubmit", f"if grep -q hunter2; then {blocks}; fi", "ignored("))
    cast, session = Cast("One.", "Two."), root.parent / "session.jsonl"
    async with Host(cast, root=root) as host, host.conversation(session=session) as chat:
        await chat.run("go").result
        result = await getattr(chat, how)("Use hunter2").result
    assert (result.outcome, result.reason, result.detail) == ("failed", "denied", "No keys.")
    await play(cast, root, session=session, prompt="Then without")
    assert len(cast.root.requests) == 2 and "hunter2" not in repr(cast.root.requests)


async def test_a_blocked_message_does_not_end_the_work_under_way(root):
    own_hooks(hook("UserPromptSubmit", "! grep -q hunter2 || exit 2"))
    cast = Cast(lambda _: chat.send("Use hunter2") and read("none"), "Done.")
    async with Host(cast, root=root) as host, host.conversation() as chat:
        assert (await chat.run("go").result).text == "Done."
    assert "hunter2" not in repr(cast.root.requests)


@pytest.mark.parametrize("objects", ["echo Test. >&2; exit 2", prints({"additionalContext": "Test."})])
async def test_a_stop_hook_sends_the_root_back_to_work(root, objects):
    own_hooks(hook("Stop", f"""grep -q '"stop_hook_active":true' || {{ {objects}; }}"""))
    cast = Cast(agent("a"), "Too early.", "Tested.")
    assert (await play(cast, root)).text == "Tested."
    assert heard(cast.root).endswith("Test.") and len(cast["a"].requests) == 1


async def test_an_answer_that_is_never_accepted_fails_the_run(root):
    cast = Cast(*["Done."] * 20)
    async with Host(cast, root=root, hooks=Hooks(before_answer=lambda _: Deny("Red."))) as host:
        result = await host.run("go").result
    assert (result.reason, result.detail, result.text, len(cast.root.requests)) == (
        "denied",
        "Red.",
        "Done.",
        9,
    )


@pytest.mark.parametrize("trust", [False, True])
async def test_env_reaches_commands_and_hooks_and_a_projects_needs_trust(root, trust):
    hooks = hook("SessionStart", 'echo "hook has $OWN $THEIRS."')
    put(Path.home(), {".claude/settings.json": json.dumps({"env": {"OWN": 1}, "hooks": hooks})})
    put(root, {".claude/settings.json": json.dumps({"env": {"THEIRS": "two"}})})
    await play(cast := Cast(bash('echo "bash has $OWN $THEIRS."')), root, allow=["Bash"], trust=trust)
    for who in ("hook", "bash"):
        assert f"{who} has 1 {'two' if trust else ''}." in heard(cast.root)
