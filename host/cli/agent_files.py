"""`retinue agents`."""

import os
from collections.abc import Iterator, Mapping
from typing import Any

from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from retinue.backends import Anthropic
from retinue.cli import plan, streams, values
from retinue.cli.options import Options
from retinue.cli.showing import print_out
from retinue.display.text import line

Entry = Mapping[str, Any]
_WHOLE = 4096


def report(options: Options, as_json: bool) -> None:
    settings = plan.load_settings(options, plan.load_catalog(options))
    provider, _, name = plan.chosen_model(options, settings).partition(":")
    with plan.as_bad_usage():  # Reading the catalog needs no key, so none is asked for.
        anthropic = (
            provider.strip().lower() == "anthropic"
            and Anthropic(name, base_url=options.base_url, api_key="unused").first_party
        )
    found = settings.catalog.report(
        anthropic=anthropic, agent_models=values.agent_models(options.agent_model)
    )
    if as_json:
        streams.write_json(found, indent=2)
    else:
        print_out(_drawn(found))


def _drawn(report: Mapping[str, list[Entry]]) -> Iterator[RenderableType]:
    table = Table(box=None, pad_edge=False, header_style="dim")
    for heading in ("agent", "source", "model", "tools"):
        table.add_column(heading, overflow="fold", style="bold" if heading == "agent" else None)
    for agent in report["agents"]:
        cells = (agent["name"], agent["source"], _model(agent), _tools(agent))
        table.add_row(*(Text(line(cell, _WHOLE)) for cell in cells))
    yield table

    sections = {
        ("Notes", "yellow"): [note for agent in report["agents"] for note in _notes(agent)],
        ("Shadowed", "yellow"): [
            f"{lost['name']} in {_path(lost['file']) if lost['file'] else lost['source']}: "
            f"the one from {lost['by']} is used"
            for lost in report["shadowed"]
        ],
        ("Problems", "red"): [f"{_path(each['file'])}: {each['reason']}" for each in report["problems"]],
    }
    for (heading, colour), entries in sections.items():
        if entries:
            yield Text(f"\n{heading}", style=f"bold {colour}")
            yield from (Text(f"  {line(entry, _WHOLE)}") for entry in entries)


def _model(agent: Entry) -> str:
    model = agent["model"]
    if "model" in model:
        return str(model["model"])
    declared = model["declared"] or "inherit"
    return "inherit" if declared.lower() == "inherit" else f"inherit, not {declared}"


def _tools(agent: Entry) -> str:
    granted, denied = agent["tools"], agent["disallowed"]
    if granted != "*":  # a name in both lists is simply not there
        denied = [name for name in denied if name not in granted]
        granted = [name for name in granted if name not in agent["disallowed"]]
    tools = "all" if granted == "*" else ", ".join(granted) or "none"
    return f"{tools} except {', '.join(denied)}" if granted and denied else tools


def _notes(agent: Entry) -> Iterator[str]:
    if agent["unknown_tools"]:
        yield f"{agent['name']}: unknown tools, which grant nothing: {', '.join(agent['unknown_tools'])}"
    if agent["ignored_keys"]:
        yield f"{agent['name']}: ignored keys: {', '.join(agent['ignored_keys'])}"


def _path(file: str) -> str:
    return file.removeprefix(os.path.join(os.getcwd(), ""))
