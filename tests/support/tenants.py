"""A `Host` as a service makes it: a store, no workspace, and agents in code."""

from retinue import AgentType, Host

from support import projects
from support.harness import unwrapped
from support.memory import MemoryStore

WORKER = AgentType("worker", "Does a job.", instructions="You work.")


def service(model, system=None, **options):
    return Host(
        model, system=system, **{"store": MemoryStore(), "workspace": False, "agents": [WORKER], **options}
    )


def worker(prompt, **more):
    return projects.agent(prompt, "worker", **more)


def after_a_crash(store):
    """What the next process would find if this one died now."""
    return store.copy_to(MemoryStore())


def later(request):
    return "later"


async def until_event(events, condition):
    """Read up to the first event that fits, and give all that were read."""
    read = []
    async for event in events:
        read.append(event)
        if condition(event):
            return read
    raise AssertionError(f"the events ended first: {read}")


def is_end(event):
    return event.terminal and event.reason != "suspended"


async def open_prompt(chat):
    """The conversation's one prompt, once there is one."""
    async for event in chat.events():
        if getattr(unwrapped(event), "awaiting", ()) and (prompts := await chat.prompts()):
            [prompt] = prompts
            return prompt
    raise AssertionError("nobody was asked")
