"""The options that several commands share."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Option

AgentsDirs = Annotated[
    list[Path] | None,
    Option(
        "--agents-dir", metavar="DIR", help="Read agent files here, not in the default places. Repeatable."
    ),
]
Plugins = Annotated[
    list[Path] | None,
    Option("--plugin", metavar="DIR", help="Read a plugin's agents, not the default places'. Repeatable."),
]
AddedPlugins = Annotated[
    list[Path] | None,
    Option("--add-plugin", metavar="DIR", help="Read a plugin as well as the default places. Repeatable."),
]
Bindings = Annotated[
    list[str] | None,
    Option(metavar="NAME=TOOL", help="What agent files mean by a name such as WebSearch. Repeatable."),
]
Root = Annotated[Path | None, Option(metavar="DIR", help="The project's folder.  [default: .]")]
Model = Annotated[
    str | None,
    Option(
        metavar="SPEC",
        help="PROVIDER:NAME, for openai, anthropic, azure, bedrock, vertex, ollama, local or pydantic-ai."
        "  [default: $RETINUE_MODEL]",
    ),
]
BaseUrl = Annotated[
    str | None, Option(metavar="URL", help="The model's endpoint, if not the provider's own.")
]
AgentModels = Annotated[
    list[str] | None,
    Option(metavar="ALIAS=SPEC", help="The model for agents that ask for ALIAS, such as haiku. Repeatable."),
]
Output = Annotated[
    Literal["text", "json", "stream-json"],
    Option(help="What goes to stdout: the answer, one JSON object, or each event as a line of JSON."),
]
JsonSchema = Annotated[
    str | None, Option(metavar="FILE", help="The answer must be JSON that fits this schema.")
]
Attach = Annotated[
    list[Path] | None, Option(metavar="FILE", help="An image or a PDF that goes with the prompt. Repeatable.")
]
StoreAddress = Annotated[
    str | None,
    Option(
        "--store", metavar="DIR|URL", help="A folder or a postgresql:// address, where sessions go by id."
    ),
]
Session = Annotated[
    str | None,
    Option(
        metavar="FILE|ID", help="The transcript, or with --store its id.  [default: in ~/.retinue/sessions]"
    ),
]
Continue = Annotated[
    bool, Option("--continue", help="Go on with --session, or else with this project's latest session.")
]


def _count(help: str) -> Any:
    return Option(metavar="N", help=help)


@dataclass(frozen=True, kw_only=True)
class Options:
    """None means that it was not given."""

    model: Model = None
    base_url: BaseUrl = None
    option: Annotated[
        list[str] | None, Option(metavar="KEY=JSON", help="A further field of each request. Repeatable.")
    ] = None
    agent_model: AgentModels = None
    price: Annotated[
        list[str] | None,
        Option(
            metavar="[SPEC=]IN,OUT",
            help="US dollars for a million tokens, of --model or of another. Repeatable.",
        ),
    ] = None
    context_window: Annotated[int | None, _count("The model's window, in tokens.")] = None
    toolset: Annotated[
        Literal["full", "small"] | None,
        Option(help="`small` is a few short tools, for a small model.  [default: small for local:]"),
    ] = None
    outage_timeout: Annotated[
        float | None,
        Option(metavar="SECONDS", help="Wait this long for a model that is down.  [default: 3600]"),
    ] = None
    request_timeout: Annotated[
        float | None, Option(metavar="SECONDS", help="Give up on a model that is silent for this long.")
    ] = None
    root: Root = None
    agents_dir: AgentsDirs = None
    plugin: Plugins = None
    add_plugin: AddedPlugins = None
    bind: Bindings = None
    agent: Annotated[
        str | None,
        Option(metavar="NAME", help="Give the prompt to this agent, with its own tools and model."),
    ] = None
    dialect: Annotated[
        Literal["agent", "task"] | None,
        Option(help="Which tools the model delegates with.  [default: agent]"),
    ] = None
    background: Annotated[
        bool | None, Option("--background", help="The task dialect, with every child in the background.")
    ] = None
    mcp_config: Annotated[
        Path | None,
        Option(metavar="FILE", help="Start the MCP servers in this .mcp.json, and use their tools."),
    ] = None
    allow: Annotated[
        list[str] | None,
        Option(metavar="RULE", help="Run without asking, as in Edit or 'Bash(git diff:*)'. Repeatable."),
    ] = None
    deny: Annotated[
        list[str] | None, Option(metavar="RULE", help="Never run, as in bash or 'Read(./.env)'. Repeatable.")
    ] = None
    settings: Annotated[
        Path | None,
        Option(metavar="FILE", help="Further settings, such as rules and hooks, that count as your own."),
    ] = None
    trust: Annotated[
        bool | None, Option("--trust", help="Let the project's allow rules, hooks and MCP servers count.")
    ] = None
    scripts: Annotated[
        bool | None, Option("--scripts", help="Let the model start many agents from a script of its own.")
    ] = None
    no_sandbox: Annotated[
        bool | None, Option("--no-sandbox", help="Run commands with all of your account's rights.")
    ] = None
    pass_env: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="Let commands see this variable, though it looks secret. Repeatable."),
    ] = None
    allow_private: Annotated[
        list[str] | None,
        Option(metavar="HOST", help="Let web_fetch reach this private host or network. Repeatable."),
    ] = None
    max_live: Annotated[int | None, _count("Children at once, in the whole tree.  [default: 20]")] = None
    max_depth: Annotated[int | None, _count("Levels of children.  [default: 3]")] = None
    max_requests: Annotated[int | None, _count("Model requests in flight.")] = None
    max_total_tokens: Annotated[int | None, _count("Stop when the tree has spent this many tokens.")] = None
    max_cost: Annotated[
        float | None, Option(metavar="USD", help="Stop when the tree has spent this many US dollars.")
    ] = None
    max_seconds: Annotated[
        float | None, Option(metavar="SECONDS", help="Stop when the agents have worked for this long.")
    ] = None
    max_agents: Annotated[int | None, _count("Children that one run may start, at any depth.")] = None


def with_options(
    *, only: tuple[str, ...] = (), without: tuple[str, ...] = ()
) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Shows typer each field of `Options` in place of a command's first parameter, which then gets them."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        shared = [
            inspect.Parameter(field.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=field.type)
            for field in fields(Options)
            if field.name not in without and (field.name in only or not only)
        ]

        @functools.wraps(command, assigned=("__module__", "__name__", "__doc__"))
        def gather(**given: Any) -> None:
            command(Options(**{option.name: given.pop(option.name) for option in shared}), **given)

        parameters = [*list(inspect.signature(command).parameters.values())[1:], *shared]
        gather.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        gather.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return gather

    return decorate
