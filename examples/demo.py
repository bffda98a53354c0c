"""A parent sends children through this repository's source, with the real tools.

`python examples/demo.py --real` (`make demo`) has a language model do a job, and checks its answer.
Without `--real` it is a wider survey, by RETINUE_MODEL if that is set and else by a rule-driven stand-in.
A further argument, FILE, keeps the transcript for `retinue show FILE`.
"""

import asyncio
import os
import sys
from pathlib import Path

from demo_model import real
from demo_model.stand_in import stand_in

from retinue import Budget, Catalog, Host, TranscriptError
from retinue.backends import ConfigurationError
from retinue.display import progress, text  # the command's own display, which is not public

REPOSITORY = Path(__file__).resolve().parent.parent
PROMPT = (
    "Survey the Python source in protocol/, actors/ and host/. Send one Explore agent to each folder, "
    "all three in one turn. Each reports how many modules and classes its folder has, and what the module "
    "with the most classes is for. Then sum up."
)


async def main(arguments: list[str]) -> int:
    session = next((argument for argument in arguments if argument != "--real"), None)
    model = os.environ.get("RETINUE_MODEL", "").strip()
    if model:
        print(f"Using {model}.\n", flush=True)
    if "--real" in arguments and (chosen := model or await real.embedded_model()):
        answer = await run_job(chosen, real.PROMPT, session, real.BUDGET)
        return 0 if answer is not None and real.check(answer, REPOSITORY) else 1
    if not model:
        print(
            "This uses a rule-driven stand-in, not a language model.\n"
            "The agents and their tools are real, and every figure comes from what the tools returned.\n",
            flush=True,
        )
    return 1 if await run_job(model or stand_in, PROMPT, session) is None else 0


async def run_job(model, prompt: str, session: str | None, budget: Budget | None = None) -> str | None:
    read_only = ["write_file", "edit_file", "bash", "web_fetch"]
    async with Host(model, root=REPOSITORY, catalog=Catalog(), deny=read_only, budget=budget) as host:
        run = host.run(prompt, session=session)
        # The stand-in is done in a blink, so lines that stay show more than a live tree would.
        with progress.for_stderr(live=model is not stand_in) as shown:
            await shown.follow(run.events())
            await run.drained
    result = await run.result
    if result.outcome != "completed":
        print(f"The run {result.outcome}: {text.inert(result.detail or '')}", file=sys.stderr)
        return None
    print(f"\n{text.inert(result.text)}")
    return result.text


if __name__ == "__main__":
    try:
        sys.exit(asyncio.run(main(sys.argv[1:])))
    except (ConfigurationError, TranscriptError) as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(130)
