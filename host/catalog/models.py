"""Which model an agent runs on."""

import re
from collections.abc import Mapping

import msgspec

ALIASES = ("sonnet", "opus", "haiku")
_FULL_SPEC = re.compile(r"[a-z]+:.+")


class ModelChoice(msgspec.Struct, frozen=True, kw_only=True):
    """Either `model`, a spec such as `anthropic:sonnet`, or the `reason` for using the caller's."""

    declared: str | None
    model: str | None = None
    reason: str | None = None

    @property
    def inherit(self) -> bool:
        return self.model is None


def choose_model(declared: str | None, *, anthropic: bool, agent_models: Mapping[str, str]) -> ModelChoice:
    def inherit(reason: str) -> ModelChoice:
        return ModelChoice(declared=declared, reason=reason)

    if not declared:
        return inherit("no model is declared")
    # Claude Code's `[1m]` picks a context size, and is no part of the model's id.
    name = declared.strip().lower().removesuffix("[1m]")
    if name == "inherit":
        return inherit("it asks for its caller's model")
    mapped = {alias.lower(): spec for alias, spec in agent_models.items()}.get(name)
    if mapped == "inherit":
        return inherit(f"agent_models maps {name} to the caller's model")
    if mapped and _FULL_SPEC.fullmatch(mapped):
        return ModelChoice(declared=declared, model=mapped)
    if not (mapped or name in ALIASES or re.fullmatch(r"claude-[a-z0-9.-]+", name)):
        return inherit(f"{declared!r} is not a known alias or a claude-* id; agent_models can map it")
    if not anthropic:
        return inherit(
            f"{declared!r} needs Anthropic's own API; agent_models can map it to a full model spec"
        )
    return ModelChoice(declared=declared, model=f"anthropic:{mapped or name}")
