"""Which model an agent runs on."""

import re
from collections.abc import Mapping
from typing import NamedTuple

ALIASES = ("sonnet", "opus", "haiku")


class ModelChoice(NamedTuple):
    """Either a `model`, as a spec such as `anthropic:sonnet`, or the `reason` for using the caller's."""

    model: str | None = None
    reason: str | None = None


def choose_model(declared: str | None, *, anthropic: bool, agent_models: Mapping[str, str]) -> ModelChoice:
    """Chooses a model for an agent. `anthropic` says whether the caller is on Anthropic's own API."""
    if not declared:
        return ModelChoice(reason="no model is declared")
    # Claude Code's `[1m]` picks a context size, and is no part of the model's id.
    name = declared.strip().lower().removesuffix("[1m]")
    if name == "inherit":
        return ModelChoice(reason="it asks for its caller's model")
    mapped = {alias.lower(): spec for alias, spec in agent_models.items()}.get(name)
    if mapped == "inherit":
        return ModelChoice(reason=f"agent_models maps {name} to the caller's model")
    if mapped and re.fullmatch(r"[A-Za-z-]+:.+", mapped):
        return ModelChoice(mapped)
    if not (mapped or name in ALIASES or re.fullmatch(r"claude-[a-z0-9.-]+", name)):
        return ModelChoice(
            reason=f"{declared!r} is not a known alias or a claude-* id; agent_models can map it"
        )
    if not anthropic:
        return ModelChoice(
            reason=f"{declared!r} needs Anthropic's own API; agent_models can map it to a full model spec"
        )
    return ModelChoice(f"anthropic:{mapped or name}")
