"""A run with a foreground child, a background one, a question and a grandchild, and what must hold of it.

The model reads only the text of its conversation, so it can pick up after a crash at any point, in
this process or behind a server. An agent's type is its job, and its answer is `ANSWER<job>`.
"""

import asyncio
import collections
import json
import os
import re
import uuid
from dataclasses import dataclass
from pathlib import Path

from retinue import Catalog, Host, Tools
from retinue.protocol import Reply, Spent, ToolCall
from retinue.testing import Scripted

from support.model_wire import check_pairs

MODES = {
    "agent": {"dialect": "agent"},
    "task": {"dialect": "task"},
    "task-background": {"dialect": "task", "background": True},
}
TEAMS = {"root": ["plain", "slow", "asker", "middle"], "middle": ["leaf"]}
JOBS = [job for team in TEAMS.values() for job in team]
PADDING = " and so on" * 300  # longer than a settle record's excerpt
AGENT = rf"((?:{'|'.join(JOBS)})-\d+)"


def answer(job):
    return f"ANSWER[{job}]{PADDING}END[{job}]"


def write_agent_files(folder):
    folder.mkdir(parents=True)
    for job in JOBS:
        (folder / f"{job}.md").write_text(f"---\ndescription: Does a job.\n---\nJOB[{job}]\n")
    return folder


def job_of(messages):
    found = re.search(r"JOB\[(\w+)\]", messages[0].content)
    return found[1] if found else "root"


def call(tool, **arguments):
    return ToolCall(f"call_{uuid.uuid4().hex[:12]}", tool, json.dumps(arguments))


def decide(messages, mode):
    job = job_of(messages)
    calls = [made for message in messages for made in message.tool_calls]
    if job in TEAMS:
        return _lead(job, messages, calls, mode)
    if job == "asker" and not any("Blue." in message.content for message in messages):
        return [call("ask_parent", question="Which colour?")]
    if job in ("slow", "leaf") and len(calls) < 2:
        return [call("effect", nonce=uuid.uuid4().hex)]
    return answer(job)


def _lead(job, messages, calls, mode):
    if not calls:
        return [_delegate(each, mode) for each in TEAMS[job]]
    spoke = max(index for index, message in enumerate(messages) if message.role == "assistant")
    news = "\n".join(message.content for message in messages[spoke + 1 :])
    heard = "\n".join(message.content for message in messages if message.role != "assistant")
    missing = [each for each in TEAMS[job] if f"ANSWER[{each}]" not in heard]
    todo = {}
    by_id = {made.id: made for made in calls}
    for message in messages[spoke + 1 :]:
        if message.role == "tool" and re.search(
            "outcome is unknown|never ran|^Not (done|started)", message.content
        ):
            made = by_id[message.tool_call_id]
            if made.name in ("agent", "task", "send_message"):
                todo[re.search("|".join(JOBS), made.arguments)[0]] = call(
                    made.name, **json.loads(made.arguments)
                )
    for agent_id, then in re.findall(rf"{AGENT} (?:was interrupted|was cancelled)([^\n]*)", news):
        each = agent_id.partition("-")[0]
        can_go_on = mode == "agent" and not re.search("Delegate again|before it started", then)
        todo[each] = (
            call("send_message", to=agent_id, message="Go on.") if can_go_on else _delegate(each, mode)
        )
    replies = [
        call("task_answer", **{"agent-id": agent_id, "answer": "Blue."})
        for agent_id in set(re.findall(rf'task_answer with agent-id "{AGENT}"', news))
    ]
    waits = set(re.findall(rf"STATUS: interim\n{AGENT}", news)) if mode == "task" else ()
    waits = [each for each in sorted(waits) if each.partition("-")[0] in set(missing).difference(todo)]
    replies += [call("task_wait", **{"agent-id": agent_id}) for agent_id in waits]
    replies += [made for each, made in todo.items() if each in missing]
    return replies or (f"Waiting for {missing}." if missing else answer(job))


def _delegate(job, mode):
    if mode != "agent":
        return call("task", **{"agent-type": job, "prompt": f"Do {job}."})
    return call("agent", description=job, prompt="Do it.", subagent_type=job, run_in_background=job == "slow")


class Witness:
    """What was really done, kept apart from the transcripts."""

    def __init__(self, path):
        self.path = path

    def note(self, *words):
        file = os.open(self.path, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        os.write(file, " ".join(words).encode() + b"\n")
        os.close(file)

    def take(self, kind):
        lines = self.path.read_text().splitlines() if self.path.exists() else []
        return [line.split()[1] for line in lines if line.startswith(kind)]


def mixed_host(folder, agents, mode, **options):
    witness = Witness(folder / "witness")

    async def effect(nonce: str) -> str:
        """Does something that must not be done twice."""
        witness.note("effect", nonce)
        await asyncio.sleep(0)
        return "Done."

    async def model(request):
        check_pairs(request.messages)
        witness.note("request", job_of(request.messages))
        await asyncio.sleep(0)
        said = decide(request.messages, mode)
        spent = Spent(input_tokens=1, output_tokens=0)
        return Reply(said, spent=spent) if isinstance(said, str) else Reply("", tuple(said), spent)

    catalog = agents if isinstance(agents, Catalog) else Catalog([agents], builtins=False)
    return Host(
        Scripted(model),
        root=folder,
        catalog=catalog,
        tools=Tools(effect),
        allow=["effect"],
        **MODES[mode],
        **options,
    )


async def go_on(host, session):
    """What a supervisor does at each start: the prompt is given again only if it was never stored."""
    async with host:
        return await host.run(None if Snapshot.of(session).messages else "Begin.", session=session).result


async def life(agents, session, mode):
    """For `crasher`."""
    result = await go_on(mixed_host(Path(session).parent, agents, mode), Path(session))
    tokens = result.spent.total_tokens if result.spent else 0
    return {"text": result.text, "tokens": tokens, "detail": result.detail}


def whole_records(path):
    lines = path.read_bytes().split(b"\n") if path.exists() else []
    return [json.loads(line) for line in lines[:-1]]


def transcripts(session):
    return sorted(session.parent.rglob("*.jsonl"))


@dataclass
class Snapshot:
    """The transcripts at one moment, read without Retinue's help."""

    records: dict
    messages: list
    finished: set
    replies: int
    requests: int
    completed: bool

    @classmethod
    def of(cls, session):
        records = {path: whole_records(path) for path in transcripts(session)}
        stored = {
            path: [record["payload"]["message"] for record in lines if record["type"] == "message"]
            for path, lines in records.items()
        }
        said = [m.get("content", "") for each in stored.values() for m in each if m["role"] == "assistant"]
        ends = [r["payload"]["outcome"] for r in records.get(session, []) if r["type"] == "run-ended"]
        return cls(
            records,
            stored.get(session, []),
            {job for job in ["root", *JOBS] if answer(job) in said},
            len(said),
            len(Witness(session.parent / "witness").take("request")),
            "completed" in ends,
        )


def check_recovery(session, mode, crashes, text, tokens, *, killed=True):
    """`crashes` has a snapshot from after each stop. Each reply is one of `tokens`; None skips that.

    A process that is not killed also reports a reply that it paid for and could no longer store.
    """
    end, witness = Snapshot.of(session), Witness(session.parent / "witness")
    assert text == answer("root")
    heard = "\n".join(m.get("content", "") for m in end.messages if m["role"] != "assistant")
    assert {job: heard.count(answer(job)) for job in TEAMS["root"]} == dict.fromkeys(TEAMS["root"], 1)
    for crash in crashes:
        # With `task` an interrupted child cannot be continued, so its successor needs a leaf of its own.
        finished = crash.finished if mode == "agent" else crash.finished - {"leaf"}
        assert not finished.intersection(witness.take("request")[crash.requests :]), "paid for again"
        for path, records in crash.records.items():
            assert end.records[path][: len(records)] == records, "history was rewritten"
    effects = witness.take("effect")
    assert len(effects) == len(set(effects)), "a tool call was repeated"
    _check_children(end, session)
    if tokens is not None and not crashes[-1].completed:
        most = end.replies if killed else end.requests
        assert end.replies <= tokens <= most, f"{tokens} tokens were reported for {end.replies} replies"


def _check_children(end, session):
    count = collections.defaultdict(collections.Counter)
    for path, records in end.records.items():
        assert [record["id"] for record in records] == list(range(1, len(records) + 1))
        for record in records:
            if record["type"] in ("subagent-spawned", "subagent-settled"):
                key = (record["payload"]["agent-id"], record["payload"].get("generation", 1))
                count[record["type"], path == session][key] += 1
    spawned = count["subagent-spawned", True] + count["subagent-spawned", False]
    numbers = [(agent_id.partition("-")[2], generation) for agent_id, generation in spawned.elements()]
    assert len(numbers) == len(set(numbers)), f"an id was used twice: {spawned}"
    assert {count["subagent-settled", True][key] for key in count["subagent-spawned", True]} == {1}
