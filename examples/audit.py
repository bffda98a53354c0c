"""A two-stage audit of a folder: a reviewer reads each Python file, and a verifier checks each finding.

    python examples/audit.py [FOLDER] [--store FOLDER] [--model SPEC]

Without `--model`, rules stand in for one, so no key is needed. With `--store`, kill it at any point and run
it again: what was finished is not paid for twice.
"""

import argparse
import asyncio
import re
from dataclasses import dataclass
from pathlib import Path

import msgspec

from retinue import AgentType, Catalog, Host, Run
from retinue.display import progress, text  # the command's own display, which is not public
from retinue.protocol import Request
from retinue.stores import FileStore
from retinue.testing import Scripted


@dataclass
class Review:
    suspects: list[str]


@dataclass
class Verdict:
    hides_errors: bool


async def audit(run: Run, pattern: str) -> str:
    listing = (await run.call("glob", pattern=pattern)).content.splitlines()
    # Sorted, so that the report does not depend on which file was saved last.
    sources = {
        path: (await run.call("read_file", path=path)).content
        for path in sorted(listing)
        if path.endswith(".py")
    }
    reviews = await run.map("reviewer", sources.values(), output=Review)
    suspects = [
        (path, name)
        for path, review in zip(sources, reviews, strict=True)
        if review.output
        for name in review.output.suspects
    ]
    questions = (f"{sources[path]}\n\nThe function to check: {name}" for path, name in suspects)
    verdicts = await run.map("verifier", questions, output=Verdict)
    confirmed = [
        f"{path}: {name}"
        for (path, name), verdict in zip(suspects, verdicts, strict=True)
        if verdict.output and verdict.output.hides_errors
    ]
    failed = sum(result.outcome != "completed" for result in (*reviews, *verdicts))
    counts = (
        f"{len(sources)} files, {len(suspects)} suspects, {len(confirmed)} confirmed, {failed} agents failed."
    )
    return "\n".join([*confirmed, counts])


AGENTS = [
    AgentType("audit", "Finds functions that hide errors.", code=audit),
    AgentType(
        "reviewer",
        "Reviews one file.",
        instructions="You are given a Python file. List the names of its functions that contain `except`.",
        tools=[],
    ),
    AgentType(
        "verifier",
        "Checks one finding.",
        instructions="You are given a Python file and a function. It hides errors if it catches "
        "`Exception` or everything, and does not `raise` it again.",
        tools=[],
    ),
]


async def stand_in(request: Request) -> str:
    prompt = next(message.content for message in request.messages if message.role == "user")
    source, _, name = prompt.partition("\n\nThe function to check: ")
    parts = re.split(r"\bdef (\w+)", source)[1:]
    bodies = dict(zip(parts[::2], parts[1::2], strict=True))
    if not name:
        return msgspec.json.encode(Review([each for each in bodies if "except" in bodies[each]])).decode()
    caught = re.search(r"except(?: Exception\b[^:]*)?:(.*)", bodies[name], re.DOTALL)
    return msgspec.json.encode(Verdict(bool(caught and "raise" not in caught[1]))).decode()


async def main(folder: Path, store: Path | None, model: str | None) -> None:
    host = Host(
        model or Scripted(stand_in, name="stand-in"),
        root=folder,
        catalog=Catalog([], builtins=False),
        agents=AGENTS,
        main_agent="audit",
        store=FileStore(store) if store else None,
    )
    async with host, host.conversation(id="audit") as chat:
        run = chat.resume() if chat.messages else chat.run("**/*.py")
        with progress.for_stderr() as shown:
            await shown.follow(run.events())
            await run.drained
    result = await run.result
    if result.outcome != "completed":
        raise SystemExit(f"The audit {result.outcome}: {text.inert(result.detail or '')}")
    print(text.inert(result.text))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", nargs="?", type=Path, default=Path(__file__).parents[1] / "host" / "system")
    parser.add_argument("--store", type=Path)
    parser.add_argument("--model")
    asyncio.run(main(**vars(parser.parse_args())))
