"""Gives a model jobs that a program can check, and reports how it did.

    python evals/run.py ollama:qwen3:8b [--toolset small] [--seed N] [--only JOB]

Each result is kept as soon as it is known, so a run that was interrupted goes on where it stopped.
"""

import argparse
import asyncio
import json
import re
import shutil
import sys
import tempfile
import time
from pathlib import Path

from jobs import SMALL_WINDOW, Job, Project, Seen

from retinue import Catalog, Host
from retinue.backends import Backend, BackendError, ConfigurationError, Local, from_spec
from retinue.protocol import AnyEvent, Compacted, RunEnded, RunStarted, Subagent, ToolEnded


async def through_retinue(
    job: Job, model: Backend, root: Path, session: Path, arguments: argparse.Namespace
) -> Seen:
    window = SMALL_WINDOW if job.feature == "overflow" else None
    if window and arguments.model.startswith("ollama:"):
        model = from_spec(arguments.model, options={"num_ctx": window})
    session.unlink(missing_ok=True)
    shutil.rmtree(f"{session}.d", ignore_errors=True)  # the children of an attempt that was interrupted
    events = []
    rules = {"allow": ["write_file", "edit_file"], "deny": ["bash"]}
    host = Host(
        model, root=root, catalog=Catalog(), toolset=arguments.toolset, context_window=window, **rules
    )
    async with host, host.conversation(session=session) as chat:
        for prompt in job.prompts:
            async with asyncio.timeout(arguments.seconds):
                events += [event async for event in chat.run(prompt).events()]
    return read_events(events)


def read_events(events: list[AnyEvent]) -> Seen:
    ends = [event for event in events if isinstance(event, RunEnded)]
    below = [event for event in events if isinstance(event, Subagent)]
    starts = [event.agent_id for event in below if isinstance(event.inner, RunStarted)]
    results = [event for event in events if isinstance(event, ToolEnded)]
    their_results = [event.inner for event in below if isinstance(event.inner, ToolEnded)]
    happened = {
        "question": any(each.name == "ask_parent" and not each.is_error for each in their_results),
        "background": any(
            each.name != "send_message" and each.content.startswith("STATUS: started") for each in results
        ),
        "follow-up": len(starts) > len(set(starts)),
        "overflow": any(isinstance(event, Compacted) for event in events),
    }
    return Seen(
        answers=[end.text for end in ends],
        children=len(set(starts)),
        features=frozenset(name for name, did in happened.items() if did),
        tokens=sum(end.spent.total_tokens or 0 for end in ends if end.spent),
        failure="; ".join(f"{end.outcome}: {end.reason}" for end in ends if end.outcome != "completed"),
    )


async def attempt(
    job: Job, model: Backend, project: Project, folder: Path, arguments: argparse.Namespace
) -> dict:
    if isinstance(model, Local):  # so that the time of loading counts towards no job
        await model.load(lambda message: print(message, file=sys.stderr))
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch).resolve()
        project.write(root)
        began = time.monotonic()
        try:
            if arguments.peer:
                from openai_agents_peer import through_openai_agents

                seen = await asyncio.wait_for(through_openai_agents(job, root, arguments), arguments.seconds)
            else:
                seen = await through_retinue(job, model, root, folder / f"{job.name}.jsonl", arguments)
        except TimeoutError:
            seen = Seen([], failure=f"no answer in {arguments.seconds:g} s")
        seconds = round(time.monotonic() - began)
        return {
            "fault": job.fault(seen, root),
            "answers": seen.answers,
            "tokens": seen.tokens,
            "seconds": seconds,
        }


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", help="a spec, as for retinue run")
    parser.add_argument("--toolset", choices=["full", "small"], help="by default, the model's own")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--only", action="append", metavar="JOB", help="repeatable")
    parser.add_argument("--peer", metavar="URL", help="use OpenAI Agents instead, on this /v1 endpoint")
    parser.add_argument("--seconds", type=float, default=900, help="the limit for each prompt")
    parser.add_argument("--results", type=Path, default=Path(".cache/eval"), metavar="DIR")
    return parser.parse_args()


async def main() -> None:
    arguments = parse_arguments()
    model = from_spec(arguments.model)
    project = Project(arguments.seed)
    jobs = [job for job in project.jobs() if not (arguments.peer and job.feature)]
    if unknown := set(arguments.only or ()) - {job.name for job in jobs}:
        sys.exit(f"no job is named {', '.join(unknown)}: choose from {', '.join(job.name for job in jobs)}")
    setting = [
        arguments.model,
        "peer" if arguments.peer else arguments.toolset or "",
        f"seed{arguments.seed}",
    ]
    folder = arguments.results / re.sub(r"[^\w.=]+", "-", " ".join(setting))
    folder.mkdir(parents=True, exist_ok=True)
    results = []
    for job in jobs:
        if arguments.only and job.name not in arguments.only:
            continue
        kept = folder / f"{job.name}.json"
        if not kept.exists():
            kept.write_text(json.dumps(await attempt(job, model, project, folder, arguments)))
        results.append(result := json.loads(kept.read_text()))
        verdict = f"WRONG: {result['fault']}" if result["fault"] else "right"
        print(f"{job.name:<11}{result['tokens']:>7,} tokens {result['seconds']:>4} s  {verdict}", flush=True)
    right = sum(not result["fault"] for result in results)
    tokens, seconds = (sum(result[key] for result in results) for key in ("tokens", "seconds"))
    print(
        f"{right} of {len(results)} right, {tokens:,} tokens, {seconds} s. Delete {folder} to run them again."
    )


if __name__ == "__main__":
    try:
        asyncio.run(main())
    except (BackendError, ConfigurationError) as error:
        sys.exit(str(error))
