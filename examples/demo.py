"""A parent sends three children through this repository's source at once, with the real tools.

With RETINUE_MODEL set, that model does the work. Without, a rule-driven stand-in does.
`python examples/demo.py FILE` keeps the transcript, for `retinue show FILE`.
"""

import asyncio
import os
import sys
from pathlib import Path

from demo_model.stand_in import stand_in

from retinue import Catalog, Host, TranscriptError
from retinue.backends import ConfigurationError
from retinue.display import progress, text  # the command's own display, which is not public

REPOSITORY = Path(__file__).resolve().parent.parent
PROMPT = (
    "Survey the Python source in protocol/, actors/ and host/. Send one Explore agent to each folder, "
    "all three in one turn. Each reports how many modules and classes its folder has, and what the module "
    "with the most classes is for. Then sum up."
)


async def main(session: str | None) -> int:
    model = os.environ.get("RETINUE_MODEL", "").strip()
    if model:
        print(f"Using {model}.\n", flush=True)
    else:
        print(
            "RETINUE_MODEL is not set, so this uses a rule-driven stand-in, not a language model.\n"
            "The agents and their tools are real, and every figure comes from what the tools returned.\n"
            "For a real model, set RETINUE_MODEL to openai:NAME, anthropic:NAME or ollama:NAME.\n",
            flush=True,
        )
    read_only = ["write_file", "edit_file", "bash"]
    async with Host(model or stand_in, root=REPOSITORY, catalog=Catalog(), deny=read_only) as host:
        run = host.run(PROMPT, session=session)
        # The stand-in is done in a blink, so lines that stay show more than a live tree would.
        with progress.for_stderr(live=bool(model)) as shown:
            await shown.follow(run.events())
            await run.drained
    result = await run.result
    if result.outcome != "completed":
        print(f"The run {result.outcome}: {text.inert(result.detail or '')}", file=sys.stderr)
        return 1
    print(f"\n{text.inert(result.text)}")
    return 0


if __name__ == "__main__":
    try:
        sys.exit(asyncio.run(main(sys.argv[1] if len(sys.argv) > 1 else None)))
    except (ConfigurationError, TranscriptError) as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(130)
