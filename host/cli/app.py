"""The commands and their arguments. Each imports its work when it is chosen, so that `--help` is quick."""

import contextlib
import dataclasses
import os
import signal
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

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
Session = Annotated[str, Argument(metavar="SESSION", help="A transcript's file, or a session's id.")]
Prompt = Annotated[
    str | None, Argument(metavar="PROMPT", help="What to tell the parent, or - to read it from stdin.")
]
Stdin = Annotated[str | None, Argument(metavar="-", help="Add stdin to the prompt.")]
Json = Annotated[bool, Option("--json", help="Print it as JSON.")]


def main() -> None:
    for name in ("stdin", "stdout", "stderr"):
        if getattr(sys, name) is None:  # closed, as by `>&-`
            setattr(sys, name, open(os.devnull, "r+", encoding="utf-8"))  # noqa: SIM115
        with contextlib.suppress(OSError):  # another program, such as Node, may have left it non-blocking
            os.set_blocking(getattr(sys, name).fileno(), True)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if the parent ignored it, so would we
    try:
        app(prog_name="retinue")
    finally:
        for stream in (sys.stdout, sys.stderr):
            try:
                stream.flush()
            except OSError:  # Python would try again as it exits, and change the exit code.
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


@contextlib.contextmanager
def _working(options: Options) -> Iterator["Places"]:
    """Gives the sessions that the command may use. An error in here is told in one line, and ends it."""
    from retinue.cli import streams
    from retinue.cli.places import Places

    with streams.troubles_told(), contextlib.closing(Places(options.store)) as places:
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
def run(options: Options, prompt: Prompt = None, stdin: Stdin = None) -> None:
    """Run a parent with its agents.

    The answer goes to stdout, and progress to stderr. Exits 0 if the run completed, 1 if it failed,
    2 for bad usage, 3 if a call was denied for want of a rule, and 130 if it was interrupted.
    """
    from retinue.cli import running

    with _working(options) as places:
        sys.exit(running.run(options, places, prompt, stdin))


@app.command()
@with_options(without="session continue_")
def resume(options: Options, session: Session, prompt: Prompt = None, stdin: Stdin = None) -> None:
    """Go on after an end, an interrupt or a crash.

    An option that is not given comes from the session, unless it permits a tool or starts a program.
    """
    from retinue.cli import running

    with _working(options := dataclasses.replace(options, session=session, continue_=True)) as places:
        sys.exit(running.run(options, places, prompt, stdin))


@app.command()
@with_options(without="output json_schema")
def chat(options: Options, prompt: Prompt = None) -> None:
    """Talk with a parent while its agents work."""
    from retinue.cli import chatting

    with _working(options) as places:
        sys.exit(chatting.chat(options, places, prompt))


@app.command()
@with_options(only="store")
def sessions(
    options: Options,
    as_json: Json = False,
    limit: Annotated[int, Option(metavar="N", help="List the newest N, or all with 0.")] = 20,
    prune: Annotated[
        float | None,
        Option(metavar="DAYS", help="Delete those that have been idle this long, and list them."),
    ] = None,
    unfinished: Annotated[bool, Option("--unfinished", help="Also prune those that have work left.")] = False,
) -> None:
    """List sessions with their state and spend, or prune old ones."""
    from retinue.cli import listing, streams

    with _working(options) as places:
        if prune is not None:
            listing.prune(places, prune, unfinished, as_json)
        elif unfinished:
            raise streams.UsageError("--unfinished goes with --prune")
        else:
            listing.list_sessions(places, limit, as_json)


@app.command()
@with_options(only="model base_url agent_model root agents_dir plugin add_plugin bind settings trust")
def agents(options: Options, as_json: Json = False) -> None:
    """List the agents, and any problems with their files.

    Which model an agent gets depends on the parent's, so this takes --model too. It needs no key.
    """
    from retinue.cli import agent_files

    with _working(options):
        agent_files.report(options, as_json)


@app.command()
@with_options(only="store")
def show(
    options: Options,
    session: Session,
    html: Annotated[Path | None, Option(metavar="FILE", help="Write a timeline page there instead.")] = None,
    agent: Annotated[
        str | None, Option(metavar="ID", help="Print this agent's conversation. The root is `main`.")
    ] = None,
) -> None:
    """Print a session's tree, with status, time and cost."""
    from retinue.cli import showing

    with _working(options) as places:
        showing.show(places.existing(session), html, agent)


@app.command()
@with_options(only="store")
def export(
    options: Options,
    session: Session,
    file: Annotated[Path | None, Argument(metavar="FILE", help="Where to.  [default: ID.jsonl]")] = None,
) -> None:
    """Write a session as JSON Lines, with its children and long results in FILE.d."""
    from retinue.cli import showing

    with _working(options) as places:
        showing.export(places.existing(session), file)


@app.command()
@with_options(without="store continue_ output json_schema attach agent dialect background")
def serve(options: Options) -> None:
    """Offer the agents as an MCP server, over stdio."""
    from retinue.cli import serving

    with _working(options) as places:
        sys.exit(serving.serve_mcp(options, places))


@app.command()
@with_options(only="store")
def console(
    options: Options,
    port: Annotated[int, Option(min=0, max=65535, help="The port on loopback.  [default: any free one]")] = 0,
) -> None:
    """Watch and steer a store's conversations in a browser."""
    from retinue.cli import serving

    with _working(options) as places:
        serving.serve_console(options.store, places, port)


app.command()(simulate)
