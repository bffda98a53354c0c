"""The agents that every catalog has unless it is told otherwise."""

from retinue.catalog import wording
from retinue.catalog.agent import Agent

DEFAULT_AGENT = "general-purpose"
_SOURCE = "built-in"


def _read_only(name: str, description: str, body: str) -> Agent:
    return Agent(
        name=name,
        description=description,
        body=body,
        source=_SOURCE,
        builtin=True,
        disallowed=("agent", "send_message", "write_file", "edit_file", "multi_edit", "exit_plan_mode"),
        one_shot=True,
        memory=False,
    )


BUILTINS = (
    Agent(
        name=DEFAULT_AGENT,
        description=wording.GENERAL_DESCRIPTION,
        body=wording.GENERAL_BODY,
        source=_SOURCE,
        builtin=True,
    ),
    _read_only("Explore", wording.EXPLORE_DESCRIPTION, wording.EXPLORE_BODY),
    _read_only("Plan", wording.PLAN_DESCRIPTION, wording.PLAN_BODY),
)
