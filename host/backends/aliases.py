"""Short names for Anthropic's current models. Look them up in lower case."""

ANTHROPIC_ALIASES = {
    "opus": "claude-opus-5-6",
    "sonnet": "claude-sonnet-5-6",
    "haiku": "claude-haiku-5-5",
}
