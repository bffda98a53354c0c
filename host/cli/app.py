"""The commands and their arguments. Each imports its work when it is chosen, so that `--help` is quick."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from retinue.cli.options import AgentsDirs, BaseUrl, Model, Options, Output, Plugins, Root, with_options
from retinue.cli.simulate import simulate

app = typer.Typer(
    help="Run an LLM agent that delegates to child agents.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
Transcript = Annotated[Path, Argument(metavar="SESSION", help="A transcript that `retinue run` wrote.")]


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
    from retinue.cli import streams
    from retinue.transcript.reading import TranscriptError

    try:
        yield
    except (streams.UsageError, TranscriptError) as error:
        streams.tell(f"retinue: {' '.join(str(error).splitlines())}")
        sys.exit(streams.BAD_USAGE)
    except BrokenPipeError:
        sys.exit(streams.FAILED)
    except OSError as error:
        streams.tell(f"retinue: {error}")
        sys.exit(streams.FAILED)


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
    prompt: Annotated[str, Argument(metavar="PROMPT", help="What to do, or - to read it from stdin.")],
    session: Annotated[
        Path | None,
        Option(metavar="FILE", help="A new file for the transcript.  [default: in ~/.retinue/sessions]"),
    ] = None,
    output: Output = "text",
) -> None:
    """Run a parent with its agents.

    The answer goes to stdout, and progress to stderr. Exits 0 if the run completed, 1 if it failed,
    2 for bad usage and 130 if it was interrupted.
    """
    from retinue.cli import running

    with _errors_as_one_line():
        sys.exit(running.run(options, prompt, session, output))


@app.command()
@with_options()
def resume(
    options: Options,
    session: Transcript,
    prompt: Annotated[str | None, Argument(metavar="PROMPT", help="A further message.")] = None,
    output: Output = "text",
) -> None:
    """Go on after an end, an interrupt or a crash.

    An option that is not given comes from the session, apart from --allow and --mcp-config.
    """
    from retinue.cli import running

    with _errors_as_one_line():
        sys.exit(running.resume(options, session, prompt, output))


@app.command()
def agents(
    as_json: Annotated[bool, Option("--json", help="Print the whole report as JSON.")] = False,
    root: Root = None,
    agents_dir: AgentsDirs = None,
    plugin: Plugins = None,
    model: Model = None,
    base_url: BaseUrl = None,
) -> None:
    """List the agents, and any problems with their files.

    Which model an agent gets depends on the parent's, so this takes --model too. It needs no key.
    """
    from retinue.cli import inspecting

    options = Options(root=root, agents_dir=agents_dir, plugin=plugin, model=model, base_url=base_url)
    with _errors_as_one_line():
        inspecting.agents(options, as_json)


@app.command()
def show(
    session: Transcript,
    html: Annotated[Path | None, Option(metavar="FILE", help="Write a timeline page there instead.")] = None,
    agent: Annotated[
        str | None, Option(metavar="ID", help="Print this agent's conversation. The root is `main`.")
    ] = None,
) -> None:
    """Print a session's tree, with status, time and cost."""
    from retinue.cli import inspecting

    with _errors_as_one_line():
        inspecting.show(session, html, agent)


@app.command()
@with_options(without=("dialect", "background"))
def serve(
    options: Options,
    session: Annotated[
        Path | None,
        Option(metavar="FILE", help="The transcript.  [default: a new one in ~/.retinue/sessions]"),
    ] = None,
) -> None:
    """Offer the agents as an MCP server, over stdio."""
    from retinue.cli import serving

    with _errors_as_one_line():
        sys.exit(serving.serve(options, session))


app.command()(simulate)
