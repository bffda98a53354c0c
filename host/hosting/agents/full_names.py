"""Spelling out the agent type or skill that a call means, before any hook or rule sees that call.

The tools take only full names, so what runs is always what was judged.
"""

from collections.abc import Collection

import msgspec

from retinue.catalog import DEFAULT_AGENT
from retinue.hosting.agents.toolbox import Toolbox
from retinue.hosting.agents.tree import Setup
from retinue.protocol import ToolCall
from retinue.protocol.chat import arguments_of
from retinue.protocol.names import AGENT, SKILL, TYPE_KEYS
from retinue.tools.repair import match_name

_KEYS = {**TYPE_KEYS, SKILL: "name"}


def with_full_name(setup: Setup, toolbox: Toolbox | None, call: ToolCall) -> ToolCall:
    """Leaves alone a call of an application's own tool in the `toolbox`, whatever that is called."""
    if (key := _KEYS.get(call.name)) is None or (toolbox and toolbox.is_theirs(call.name)):
        return call
    arguments = arguments_of(call)
    if not (arguments and isinstance(given := arguments.get(key) or "", str)):
        return call
    if call.name == SKILL:
        meant = _skill_meant(given, setup.project.skill_names if setup.project else ())
    else:
        given = DEFAULT_AGENT if call.name == AGENT and not given.strip() else given
        meant = match_name(given, setup.roster.roles)
    if meant in (None, given):
        return call
    return ToolCall(call.id, call.name, msgspec.json.encode(arguments | {key: meant}).decode())


def _skill_meant(given: str, skills: Collection[str]) -> str | None:
    """Takes `/name` for `name`, and that for `plugin:name` if there is only one."""
    name = given.strip().removeprefix("/")
    meant = [name] if name in skills else [full for full in skills if full.endswith(f":{name}")]
    return meant[0] if len(meant) == 1 else None
