"""A two-stage audit of a folder: a reviewer reads each Python function, and a verifier checks each finding.

    python examples/audit.py [FOLDER] [--store FOLDER] [--model SPEC]

Without `--model`, rules stand in for one, so no key is needed. With `--store`, kill it at any point and run
it again: what was finished is not paid for twice.
"""

import argparse
import asyncio
import re
from itertools import compress
from pathlib import Path

from retinue import AgentType, Catalog, Host, Run
from retinue.display import progress, text  # the command's own display, which is not public
from retinue.protocol import Request, RunResult
from retinue.stores import FileStore
from retinue.testing import Scripted

# The questions are closed. Asked for a list of names, a small model can go on listing for ever.
REVIEW = "Does this function have an `except` clause? Reply yes or no."
VERIFY = "Does this function catch `Exception`, and then go on as if nothing had happened? Reply yes or no."
LINE_NUMBER = re.compile(r"^ *\d+\t", re.MULTILINE)
FUNCTION = re.compile(
    r"^( *(?:async )?def (\w+).*?)\s*(?=^ *(?:async def|def|class) |\Z)", re.MULTILINE | re.DOTALL
)


async def audit(run: Run, pattern: str) -> str:
    functions = []
    for path in (await run.call("glob", pattern=pattern)).content.splitlines():
        source = LINE_NUMBER.sub("", (await run.call("read_file", path=path)).content)
        functions += [(f"{path}: {name}", code) for code, name in FUNCTION.findall(source)]
    reviews = await run.map("reviewer", (f"{code}\n\n{REVIEW}" for _, code in functions))
    suspects = list(compress(functions, map(says_yes, reviews)))
    verdicts = await run.map("verifier", (f"{code}\n\n{VERIFY}" for _, code in suspects))
    confirmed = [place for place, _ in compress(suspects, map(says_yes, verdicts))]
    failed = sum(result.outcome != "completed" for result in (*reviews, *verdicts))
    counts = f"{len(functions)} functions, {len(suspects)} suspects, {len(confirmed)} confirmed"
    return "\n".join([*confirmed, f"{counts}, {failed} agents failed."])


def says_yes(result: RunResult) -> bool:
    return bool(re.match(r"\W*yes", result.text, re.IGNORECASE))


BRIEF = "Answer the question about the code with one word."
AGENTS = [
    AgentType("audit", "Finds functions that hide errors.", code=audit),
    AgentType("reviewer", "Reviews one function.", instructions=BRIEF, tools=[]),
    AgentType("verifier", "Checks one finding.", instructions=BRIEF, tools=[]),
]


async def stand_in(request: Request) -> str:
    prompt = next(message.content for message in request.messages if message.role == "user")
    code, _, question = prompt.rpartition("\n\n")
    if question == REVIEW:
        return "Yes." if "except" in code else "No."
    caught = re.search(r"except Exception\b[^:]*:(.*)", code, re.DOTALL)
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
