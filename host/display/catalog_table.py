"""The catalog's report, for a person."""

import os
from collections.abc import Iterator, Mapping
from typing import Any

from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from retinue.display.text import line

Entry = Mapping[str, Any]
_WHOLE = 4096


def draw(report: Mapping[str, list[Entry]]) -> Iterator[RenderableType]:
    table = Table(box=None, pad_edge=False, header_style="dim")
    for heading in ("agent", "source", "model", "tools"):
        table.add_column(heading, overflow="fold")
    for agent in report["agents"]:
        name = Text(line(agent["name"], _WHOLE), style="bold")
        table.add_row(
            name, *(Text(line(cell, _WHOLE)) for cell in (agent["source"], _model(agent), _tools(agent)))
        )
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
