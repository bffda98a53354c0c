"""The commands and their arguments. Each imports its work when it is chosen, so that `--help` is quick."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from retinue.cli import options as given
from retinue.cli.options import Options, with_options
from retinue.cli.simulate import simulate

if TYPE_CHECKING:
    from retinue.cli.places import Places

app = typer.Typer(
    help="Run an LLM agent that delegates to child agents.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
_OF_THE_CATALOG = ("root", "agents_dir", "plugin", "add_plugin", "bind", "settings", "trust")
Transcript = Annotated[str, Argument(metavar="SESSION", help="A transcript's file, or a session's id.")]
Stdin = Annotated[str | None, Argument(metavar="[-]", help="Add stdin to the prompt.")]


def main() -> None:
    for name in ("stdin", "stdout", "stderr"):
        if getattr(sys, name) is None:  # closed, as by `>&-`
            setattr(sys, name, open(os.devnull, "r+", encoding="utf-8"))  # noqa: SIM115
    try:
        app(prog_name="retinue")
    finally:
        for stream in (sys.stdout, sys.stderr):
            try:
                stream.flush()
            except OSError:  # Python would try again as it exits, and change the exit code.
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


@contextlib.contextmanager
def _errors_as_one_line() -> Iterator[None]:
    from retinue.cli import notices, streams
    from retinue.transcript.reading import TranscriptError

    try:
        with notices.logged_warnings_shown():
            yield
    except (streams.UsageError, TranscriptError) as error:
        streams.tell(f"retinue: {' '.join(str(error).splitlines())}")
        sys.exit(streams.BAD_USAGE)
    except BrokenPipeError:
        sys.exit(streams.FAILED)
    except OSError as error:
        streams.tell(f"retinue: {error}")
        sys.exit(streams.FAILED)


@contextlib.contextmanager
def _sessions_in(store: str | None) -> Iterator["Places"]:
    from retinue.cli.places import Places

    with _errors_as_one_line(), contextlib.closing(Places(store)) as places:
        yield places


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"retinue {version('retinue')}")
        raise typer.Exit


@app.callback()
def _before_any_command(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


@app.command()
@with_options()
def run(
    options: Options,
    prompt: Annotated[
        str | None, Argument(metavar="PROMPT", help="What to do, or - to read it from stdin.")
    ] = None,
    stdin: Stdin = None,
    session: given.Session = None,
    store: given.StoreAddress = None,
    go_on: given.Continue = False,
    output: given.Output = "text",
    json_schema: given.JsonSchema = None,
    attach: given.Attach = None,
) -> None:
    """Run a parent with its agents.

    The answer goes to stdout, and progress to stderr. Exits 0 if the run completed, 1 if it failed,
    2 for bad usage, 3 if a call was denied for want of a rule, and 130 if it was interrupted.
    """
    from retinue.cli import running, sessions, streams

    with _sessions_in(store) as places:
        if prompt is None and not go_on:
            raise streams.UsageError("give a PROMPT, or - to read it from stdin")
        chosen = (sessions.earlier if go_on else sessions.new)(options, places, session)
        sys.exit(running.Job(chosen, prompt, stdin, output, json_schema, attach or ()).start())


@app.command()
@with_options()
def resume(
    options: Options,
    session: Transcript,
    prompt: Annotated[str | None, Argument(metavar="[PROMPT]", help="A further message.")] = None,
    stdin: Stdin = None,
    store: given.StoreAddress = None,
    output: given.Output = "text",
    json_schema: given.JsonSchema = None,
    attach: given.Attach = None,
) -> None:
    """Go on after an end, an interrupt or a crash.

    An option that is not given comes from the session, unless it permits a tool or starts a program.
    """
    from retinue.cli import running, sessions

    with _sessions_in(store) as places:
        chosen = sessions.earlier(options, places, session)
        sys.exit(running.Job(chosen, prompt, stdin, output, json_schema, attach or ()).start())


@app.command()
@with_options()
def chat(
    options: Options,
    prompt: Annotated[str | None, Argument(metavar="[PROMPT]", help="The first message.")] = None,
    session: given.Session = None,
    store: given.StoreAddress = None,
    go_on: given.Continue = False,
    attach: given.Attach = None,
) -> None:
    """Talk with a parent while its agents work."""
    from retinue.cli import chatting, sessions

    with _sessions_in(store) as places:
        chatting.require_terminal()
        if go_on:
            chosen = sessions.earlier(options, places, session)
        else:
            chosen = sessions.new(options, places, session, chatting.GO_ON)
        sys.exit(chatting.chat(chosen, prompt, attach or ()))


@app.command("sessions")
def list_sessions(
    store: given.StoreAddress = None,
    as_json: Annotated[bool, Option("--json", help="Print the list as JSON.")] = False,
    limit: Annotated[int, Option(metavar="N", help="List the newest N, or all with 0.")] = 20,
    prune: Annotated[
        float | None,
        Option(metavar="DAYS", help="Delete those that have been idle this long, and list them."),
    ] = None,
    unfinished: Annotated[bool, Option("--unfinished", help="Also prune those that have work left.")] = False,
) -> None:
    """List sessions with their state and spend, or prune old ones."""
    from retinue.cli import listing, streams

    with _sessions_in(store) as places:
        if prune is not None:
            listing.prune(places, prune, unfinished, as_json)
        elif unfinished:
            raise streams.UsageError("--unfinished goes with --prune")
        else:
            listing.list_sessions(places, limit, as_json)


@app.command()
@with_options(only=(*_OF_THE_CATALOG, "model", "base_url", "agent_model"))
def agents(
    options: Options,
    as_json: Annotated[bool, Option("--json", help="Print the whole report as JSON.")] = False,
) -> None:
    """List the agents, and any problems with their files.

    Which model an agent gets depends on the parent's, so this takes --model too. It needs no key.
    """
    from retinue.cli import inspecting

    with _errors_as_one_line():
        inspecting.agents(options, as_json)


@app.command()
def show(
    session: Transcript,
    store: given.StoreAddress = None,
    html: Annotated[Path | None, Option(metavar="FILE", help="Write a timeline page there instead.")] = None,
    agent: Annotated[
        str | None, Option(metavar="ID", help="Print this agent's conversation. The root is `main`.")
    ] = None,
) -> None:
    """Print a session's tree, with status, time and cost."""
    from retinue.cli import inspecting

    with _sessions_in(store) as places:
        inspecting.show(places.existing(session), html, agent)


@app.command()
def export(
    session: Transcript,
    file: Annotated[
        Path | None, Argument(metavar="[FILE]", help="Where to write.  [default: ID.jsonl]")
    ] = None,
    store: given.StoreAddress = None,
) -> None:
    """Write a session as JSON Lines, with its children and long results in FILE.d."""
    from retinue.cli import exporting

    with _sessions_in(store) as places:
        exporting.export(places.existing(session), file)


@app.command()
@with_options(without=("dialect", "background", "agent"))
def serve(
    options: Options,
    session: Annotated[
        str | None,
        Option(metavar="FILE", help="The transcript.  [default: a new one in ~/.retinue/sessions]"),
    ] = None,
) -> None:
    """Offer the agents as an MCP server, over stdio."""
    from retinue.cli import serving

    with _errors_as_one_line():
        sys.exit(serving.serve(options, session))


@app.command()
def console(
    store: given.StoreAddress = None,
    port: Annotated[int, Option(min=0, max=65535, help="The port on loopback.  [default: any free one]")] = 0,
) -> None:
    """Watch and steer a store's conversations in a browser."""
    from retinue.cli import console

    with _errors_as_one_line():
        console.serve(store, port)


app.command()(simulate)
