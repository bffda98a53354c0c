"""The demo's job for a language model, the check of its answer, and the model that needs no key."""

import os
import re
from pathlib import Path

from retinue import Budget
from retinue.backends import BackendError, ConfigurationError, Local

MODEL = "HuggingFaceTB/SmolLM3-3B"
GIB_TO_QUANTISE = 12
# A small model that has lost its way goes on starting agents.
BUDGET = Budget(max_agents=6, max_seconds=1200)
# Short files, since on a CPU the model reads about 30 tokens a second.
CONSTANTS = {"host/workspace/limits.py": "GLOB_ALTERNATIVES", "host/catalog/todo_tool.py": "MAX_TODOS"}
PROMPT = (
    "Call the agent tool twice. First job: read {0} and report {1}. Second job: read {2} and report {3}. "
    "What is {1}, and what is {3}?"
).format(*(word for pair in CONSTANTS.items() for word in pair))


async def embedded_model() -> Local | None:
    """Loaded, or `None` once it has said why not."""
    print(
        f"This runs {MODEL} on this machine. To use another model, set RETINUE_MODEL.\n"
        "The first run downloads 6.2 GB from Hugging Face, and keeps that and 1.8 GB of quantised weights.\n"
        "On two cores, quantising and the job take 2 to 3 minutes each. `make demo-quick` needs neither.\n",
        flush=True,
    )
    if (gib := memory() / 2**30) < GIB_TO_QUANTISE:
        print(f"Memory is short: quantising needs {GIB_TO_QUANTISE} GiB, and there are {gib:.1f}.")
        return None
    try:
        model = Local(MODEL)
        await model.load(lambda message: print(message, flush=True))
    except (BackendError, ConfigurationError) as error:
        print(f"The model cannot be had: {error}")
        return None
    return model


def memory() -> int:
    """In bytes: the machine's, or a container's limit if that is less."""
    machine = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    try:
        return min(machine, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    except (OSError, ValueError):
        return machine


def check(answer: str, root: Path) -> bool:
    print("\nChecked against the files:")
    right = []
    for path, name in CONSTANTS.items():
        value = int(re.search(rf"(?m)^{name} = (\d+)", (root / path).read_text(encoding="utf-8"))[1])
        right.append(str(value) in re.findall(r"\d+", answer.replace(",", "")))
        print(f"  {name} in {path} is {value}: {'right' if right[-1] else 'NOT in the answer'}")
    return all(right)
