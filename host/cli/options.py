"""The options that several commands share. This one table says what each is, and what becomes of it."""

# `_option` gives a field, not a default that instances would share.
# ruff: noqa: RUF009

import dataclasses
import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Option

HOST = "It is passed to `Host` under the same name."
KEPT = "A session keeps it for when it goes on. Nothing that grants may be kept."
OF_MODEL = "What a session has kept applies only to the same model."
ZERO = "It may be 0, where other numbers must be positive."
ONCE = "It is about this one command, so the line that goes on leaves it out."


def _option(metavar: str | None, help: str, *marks: str) -> Any:
    return dataclasses.field(default=None, metadata={"metavar": metavar, "help": help, "marks": marks})


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """None means that it was not given."""

    session: str | None = _option("FILE|ID", "The transcript, or its id.  [default: a new id]", ONCE)
    store: str | None = _option(
        "DIR|URL", "A folder or a postgresql:// address.  [default: ~/.retinue/sessions]", ONCE
    )
    continue_: bool | None = _option(None, "Go on with --session, or else this project's latest.", ONCE)
    output: Literal["text", "json", "stream-json"] | None = _option(
        None, "What goes to stdout: the answer, one JSON object, or each event.  [default: text]", ONCE
    )
    json_schema: str | None = _option("FILE", "The answer must be JSON that fits this schema.", ONCE)
    attach: list[Path] | None = _option("FILE", "An image or a PDF that goes with the prompt.", ONCE)

    model: str | None = _option(
        "SPEC",
        "PROVIDER:NAME, for openai, anthropic, azure, bedrock, vertex, ollama, local or pydantic-ai."
        "  [default: $RETINUE_MODEL]",
        KEPT,
    )
    base_url: str | None = _option("URL", "The model's endpoint, if not the provider's own.", KEPT)
    option: list[str] | None = _option("KEY=JSON", "A further field of each request.")
    agent_model: list[str] | None = _option(
        "ALIAS=SPEC", "The model for agents that ask for ALIAS, such as haiku.", KEPT, OF_MODEL
    )
    price: list[str] | None = _option(
        "[SPEC=]IN,OUT", "US dollars for a million tokens, of --model or of another.", KEPT, OF_MODEL
    )
    context_window: int | None = _option("N", "The model's window, in tokens.", HOST, KEPT, OF_MODEL)
    toolset: Literal["full", "small"] | None = _option(
        None, "`small` is a few short tools.  [default: small for local:]", HOST, KEPT, OF_MODEL
    )
    outage_timeout: float | None = _option(
        "SECONDS", "Wait this long for a model that is down.  [default: 3600]", HOST, KEPT, OF_MODEL, ZERO
    )
    request_timeout: float | None = _option(
        "SECONDS", "Give up on a model that is silent for this long.", HOST, KEPT, OF_MODEL
    )

    root: Path | None = _option("DIR", "The project's folder.  [default: .]", KEPT)
    agents_dir: list[Path] | None = _option("DIR", "Read agent files here, not in the default places.", KEPT)
    plugin: list[Path] | None = _option("DIR", "Read a plugin's agents, not the default places'.", KEPT)
    add_plugin: list[Path] | None = _option("DIR", "Read a plugin as well as the default places.", KEPT)
    bind: list[str] | None = _option("NAME=TOOL", "What agent files mean by a name such as WebSearch.")
    agent: str | None = _option("NAME", "Give the prompt to this agent, with its own tools and model.", KEPT)
    dialect: Literal["agent", "task"] | None = _option(
        None, "Which tools the model delegates with.  [default: agent]", HOST, KEPT
    )
    background: bool | None = _option(
        None, "The task dialect, with every child in the background.", HOST, KEPT
    )
    mcp_config: Path | None = _option("FILE", "Start the MCP servers in this .mcp.json, and use their tools.")

    allow: list[str] | None = _option("RULE", "Run without asking, as in Edit or 'Bash(git diff:*)'.", HOST)
    deny: list[str] | None = _option("RULE", "Never run, as in bash or 'Read(./.env)'.", HOST, KEPT)
    settings: Path | None = _option("FILE", "Further rules, hooks and settings that count as your own.", KEPT)
    trust: bool | None = _option(None, "Let the project's allow rules, hooks and MCP servers count.")
    scripts: bool | None = _option(None, "Let the model start many agents from a script of its own.", HOST)
    no_sandbox: bool | None = _option(None, "Run commands with all of your account's rights.")
    pass_env: list[str] | None = _option("NAME", "Let commands see this secret-looking variable.", HOST)
    allow_private: list[str] | None = _option(
        "HOST", "Let web_fetch reach this private host or network.", HOST
    )

    max_live: int | None = _option("N", "Children at once, in the whole tree.  [default: 20]", HOST, KEPT)
    max_depth: int | None = _option("N", "Levels of children.  [default: 3]", HOST, KEPT, ZERO)
    max_requests: int | None = _option("N", "Model requests in flight.", HOST, KEPT)
    max_total_tokens: int | None = _option("N", "Stop when the tree has spent this many tokens.", KEPT)
    max_cost: float | None = _option("USD", "Stop when the tree has spent this many US dollars.", KEPT)
    max_seconds: float | None = _option("SECONDS", "Stop when the agents have worked for this long.", KEPT)
    max_agents: int | None = _option("N", "Children that one run may start, at any depth.", KEPT)

    def given(self, mark: str | None = None) -> dict[str, Any]:
        """Gives, by name, the options that were given: all, or those with this mark."""
        names = marked(mark) if mark else FIELDS
        return {name: value for name in names if (value := getattr(self, name)) not in (None, [])}


FIELDS = {field.name: field for field in dataclasses.fields(Options)}


def marked(mark: str) -> list[str]:
    return [name for name, field in FIELDS.items() if mark in field.metadata["marks"]]


def flag(name: str) -> str:
    return f"--{name.rstrip('_').replace('_', '-')}"


def with_options(only: str = "", without: str = "") -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Shows typer fields of `Options`, named with spaces between, in place of a command's first parameter."""
    shared = [_parameter(name) for name in only.split() or FIELDS if name not in without.split()]

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command, assigned=("__module__", "__name__", "__doc__"))
        def gather(**given: Any) -> None:
            command(Options(**{option.name: given.pop(option.name) for option in shared}), **given)

        parameters = [*list(inspect.signature(command).parameters.values())[1:], *shared]
        gather.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        gather.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return gather

    return decorate


@functools.cache
def _parameter(name: str) -> inspect.Parameter:
    kind, about = FIELDS[name].type, FIELDS[name].metadata
    help = f"{about['help']} Repeatable." if str(kind).startswith("list") else about["help"]
    annotation = Annotated[kind, Option(flag(name), metavar=about["metavar"], help=help)]  # type: ignore[valid-type]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
