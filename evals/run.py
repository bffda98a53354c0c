"""Gives a model jobs that a program can check, through `retinue run`, and reports how it did.

    python evals/run.py ollama:qwen3:8b [--seed N] [--only JOB] [-- more options for retinue run]

Each result is kept as soon as it is known, so a run that was interrupted goes on where it stopped.
"""

import argparse
import json
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from jobs import SMALL_WINDOW, Job, Project, Seen


def through_retinue(job: Job, root: Path, session: Path, arguments: argparse.Namespace) -> Seen:
    options = ["--model", arguments.model, "--root", str(root), "--output", "stream-json"]
    options += ["--allow", "write_file", "--allow", "edit_file", "--deny", "bash", *arguments.more]
    if job.feature == "overflow":
        options += ["--context-window", str(SMALL_WINDOW)]
        options += ["--option", f"num_ctx={SMALL_WINDOW}"] if arguments.model.startswith("ollama:") else []
    events = []
    session.unlink(missing_ok=True)
    shutil.rmtree(f"{session}.d", ignore_errors=True)  # the children of an attempt that was interrupted
    for number, prompt in enumerate(job.prompts):
        start = ["resume", str(session), prompt] if number else ["run", prompt, "--session", str(session)]
        done = subprocess.run(
            [sys.executable, "-m", "retinue", *start, *options],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            timeout=arguments.seconds,
        )
        if not done.stdout:
            sys.exit(done.stderr)
        events += [json.loads(line) for line in done.stdout.splitlines()]
    return read_events(events)


def read_events(events: list[dict]) -> Seen:
    ends = [event for event in events if event["type"] == "run-ended"]
    inner = [(event["agent-id"], event["inner"]) for event in events if event["type"] == "subagent"]
    starts = [agent for agent, event in inner if event["type"] == "run-started"]
    results = [event for event in events if event["type"] == "tool-ended"]
    happened = {
        "question": any(
            event["type"] == "tool-ended" and event["name"] == "ask_parent" and not event["is-error"]
            for _, event in inner
        ),
        "background": any(
            event["name"] != "send_message" and event["content"].startswith("STATUS: started")
            for event in results
        ),
        "follow-up": len(starts) > len(set(starts)),
        "overflow": any(event["type"] == "compacted" for event in events),
    }
    spent = [end["spent"] or {} for end in ends]
    return Seen(
        answers=[end["text"] for end in ends],
        children=len(set(starts)),
        features=frozenset(name for name, did in happened.items() if did),
        tokens=sum((each.get("input-tokens") or 0) + (each.get("output-tokens") or 0) for each in spent),
        failure="; ".join(
            f"{end['outcome']}: {end['reason']}" for end in ends if end["outcome"] != "completed"
        ),
    )


def attempt(job: Job, project: Project, folder: Path, arguments: argparse.Namespace) -> dict:
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch).resolve()
        project.write(root)
        began = time.monotonic()
        try:
            if arguments.peer:
                from openai_agents_peer import through_openai_agents

                seen = through_openai_agents(job, root, arguments)
            else:
                seen = through_retinue(job, root, folder / f"{job.name}.jsonl", arguments)
        except (subprocess.TimeoutExpired, TimeoutError):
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
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--only", action="append", metavar="JOB", help="repeatable")
    parser.add_argument("--peer", metavar="URL", help="use OpenAI Agents instead, on this /v1 endpoint")
    parser.add_argument("--seconds", type=float, default=900, help="the limit for each prompt")
    parser.add_argument("--results", type=Path, default=Path(".cache/eval"), metavar="DIR")
    own, more = sys.argv[1:], []
    if "--" in own:
        own, more = own[: own.index("--")], own[own.index("--") + 1 :]
    return parser.parse_args(own, argparse.Namespace(more=more))


def main() -> None:
    arguments = parse_arguments()
    project = Project(arguments.seed)
    jobs = [job for job in project.jobs() if not (arguments.peer and job.feature)]
    if unknown := set(arguments.only or ()) - {job.name for job in jobs}:
        sys.exit(f"no job is named {', '.join(unknown)}: choose from {', '.join(job.name for job in jobs)}")
    setting = [arguments.model, *(["peer"] if arguments.peer else arguments.more), f"seed{arguments.seed}"]
    folder = arguments.results / re.sub(r"[^\w.=]+", "-", " ".join(setting))
    folder.mkdir(parents=True, exist_ok=True)
    results = []
    for job in jobs:
        if arguments.only and job.name not in arguments.only:
            continue
        kept = folder / f"{job.name}.json"
        if not kept.exists():
            kept.write_text(json.dumps(attempt(job, project, folder, arguments)))
        results.append(result := json.loads(kept.read_text()))
        verdict = f"WRONG: {result['fault']}" if result["fault"] else "right"
        print(f"{job.name:<11}{result['tokens']:>7,} tokens {result['seconds']:>4} s  {verdict}", flush=True)
    right = sum(not result["fault"] for result in results)
    tokens, seconds = (sum(result[key] for result in results) for key in ("tokens", "seconds"))
    print(
        f"{right} of {len(results)} right, {tokens:,} tokens, {seconds} s. Delete {folder} to run them again."
    )


if __name__ == "__main__":
    main()
