"""A two-stage audit of a folder: a reviewer reads each Python file, and a verifier checks each finding.

    python examples/audit.py [FOLDER] [--store FOLDER] [--model SPEC]

Without `--model`, rules stand in for one, so no key is needed. With `--store`, kill it at any point and run
it again: what was finished is not paid for twice.
"""

import argparse
import asyncio
import re
from pathlib import Path

from retinue import AgentType, Catalog, Host, Run
from retinue.display import progress, text  # the command's own display, which is not public
from retinue.protocol import Request
from retinue.stores import FileStore
from retinue.testing import Scripted

REVIEW = "Which functions in this code have an `except` clause? Reply with their names only."
VERIFY = "Does the function {} catch `Exception` and then return as if nothing had happened? Reply yes or no."
LINE_NUMBER = re.compile(r"^ *\d+\t", re.MULTILINE)


async def audit(run: Run, pattern: str) -> str:
    listing = (await run.call("glob", pattern=pattern)).content.splitlines()
    paths = sorted(path for path in listing if path.endswith(".py"))
    sources = {path: LINE_NUMBER.sub("", (await run.call("read_file", path=path)).content) for path in paths}
    reviews = await run.map("reviewer", (f"{source}\n\n{REVIEW}" for source in sources.values()))
    # A model may name anything, so only the file's own functions go on to the second stage.
    suspects = [
        (path, name, code)
        for path, review in zip(paths, reviews, strict=True)
        for name, code in functions_in(sources[path]).items()
        if name in re.findall(r"\w+", review.text)
    ]
    questions = (f"def {name}{code}\n\n{VERIFY.format(name)}" for _, name, code in suspects)
    verdicts = await run.map("verifier", questions)
    confirmed = [
        f"{path}: {name}"
        for (path, name, _), verdict in zip(suspects, verdicts, strict=True)
        if re.match(r"\W*yes", verdict.text, re.IGNORECASE)
    ]
    failed = sum(result.outcome != "completed" for result in (*reviews, *verdicts))
    counts = (
        f"{len(paths)} files, {len(suspects)} suspects, {len(confirmed)} confirmed, {failed} agents failed."
    )
    return "\n".join([*confirmed, counts])


def functions_in(source: str) -> dict[str, str]:
    parts = re.split(r"\bdef (\w+)", source)[1:]
    return dict(zip(parts[::2], parts[1::2], strict=True))


BRIEF = "The whole code is in the message. Answer from it, in as few words as you can."
AGENTS = [
    AgentType("audit", "Finds functions that hide errors.", code=audit),
    AgentType("reviewer", "Reviews one file.", instructions=BRIEF, tools=[]),
    AgentType("verifier", "Checks one finding.", instructions=BRIEF, tools=[]),
]


async def stand_in(request: Request) -> str:
    prompt = next(message.content for message in request.messages if message.role == "user")
    source, _, question = prompt.rpartition("\n\n")
    functions = functions_in(source)
    if question == REVIEW:
        return ", ".join(name for name, body in functions.items() if "except" in body) or "None."
    caught = re.search(r"except Exception\b[^:]*:(.*)", functions[question.split()[3]], re.DOTALL)
    return "Yes." if caught and "raise" not in caught[1] else "No."


async def main(folder: Path, store: Path | None, model: str | None) -> None:
    host = Host(
        model or Scripted(stand_in, name="stand-in"),
        root=folder,
        catalog=Catalog([], builtins=False),
        agents=AGENTS,
        main_agent="audit",
        deny=["ask_parent"],  # nobody is there to answer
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
