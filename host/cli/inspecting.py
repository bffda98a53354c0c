"""`retinue agents` and `retinue show`, which only read."""

import difflib
import os
import shutil
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from rich.console import Console, RenderableType
from rich.text import Text

from retinue.backends import Anthropic, ConfigurationError
from retinue.cli import streams, values
from retinue.cli.hosting import chosen_model, load_catalog, load_settings
from retinue.cli.options import Options
from retinue.cli.places import Place
from retinue.cli.recordings import read_place
from retinue.display import catalog_table, dialogue, rows, text, timeline
from retinue.display.tree import ROOT, Node
from retinue.protocol import Status

_WIDTH_IN_A_PIPE = 240
_WAITED_FOR = {
    "person": "a person",
    "result": "a late result",
    "clock": "the clock",
    "operation": "an operation",
    "child": "a child",
    "parent": "its parent",
    "slot": "a slot",
}


def agents(options: Options, as_json: bool) -> None:
    settings = load_settings(options, load_catalog(options))
    anthropic = _is_on_anthropic(chosen_model(options, settings), options.base_url)
    report = settings.catalog.report(
        anthropic=anthropic, agent_models=values.agent_models(options.agent_model)
    )
    if as_json:
        streams.write_json(report, indent=2)
    else:
        print_out(catalog_table.draw(report))


def show(place: Place, page: Path | None, agent: str | None) -> None:
    status, _ = place.status()
    recording = read_place(place, live=status.state in ("working", "waiting"))
    recording.notes += [f"State: {status.state}", *why_it_waits(status)]
    if agent is not None:
        recording.root = _find(recording.root, agent)
        if page is None:
            streams.write("\n".join(dialogue.as_text(recording.root, recording.now)))
            return
    if page is None:
        print_out([*rows.draw(recording.root, recording.now, width=_width()), *map(Text, recording.notes)])
        return
    if page.suffix == ".jsonl" or (place.file and page.exists() and page.samefile(place.file)):
        raise streams.UsageError(f"--html would write over a transcript, {page}: name another file")
    # As private as the transcript, whose prompts and answers it holds.
    with open(page, "w", encoding="utf-8", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(timeline.page(recording, place.file.name if place.file else place.id))
    streams.tell(f"Wrote {page}")


def why_it_waits(status: Status) -> Iterator[str]:
    if status.reason:
        yield text.line(status.reason, 2000)
    for wait in status.waits:
        until = f" until {local_time(wait.until)}" if wait.until else ""
        what = f"{wait.agent_id or ROOT} waits for {_WAITED_FOR[wait.kind]} ({text.line(wait.what, 80)})"
        yield text.line(f"{what} since {local_time(wait.since)}{until}", 400)


def local_time(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(seconds))


def _find(root: Node, agent_id: str) -> Node:
    nodes = {node.name: node for node in root.walk()}
    if agent_id in nodes:
        return nodes[agent_id]
    nearest = text.line(", ".join(difflib.get_close_matches(agent_id, nodes, cutoff=0)), 400)
    raise streams.UsageError(f"the session has no agent {agent_id!r}: the nearest are {nearest}")


def _is_on_anthropic(model: str, base_url: str | None) -> bool:
    """Reading the catalog needs no key, so none is asked for."""
    provider, _, name = model.partition(":")
    if provider.strip().lower() != "anthropic":
        return False
    try:
        return Anthropic(name, base_url=base_url, api_key="unused").first_party
    except ConfigurationError as error:
        raise streams.UsageError(str(error)) from None


def _width() -> int:
    return shutil.get_terminal_size().columns if sys.stdout.isatty() else _WIDTH_IN_A_PIPE


def print_out(parts: Iterable[RenderableType]) -> None:
    console = Console(width=_width(), markup=False, emoji=False, highlight=False)
    with console.capture() as capture:
        for part in parts:
            console.print(part, soft_wrap=isinstance(part, Text))  # a path stays whole, to be copied
    streams.write_exactly("".join(f"{row.rstrip()}\n" for row in capture.get().splitlines()))
