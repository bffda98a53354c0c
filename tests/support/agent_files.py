"""Agent files written for a test."""

from retinue.catalog import Catalog


def write_agent(file, header="description: Does a job.", body="Do it."):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(f"---\n{header}\n---\n\n{body}\n", encoding="utf-8")
    return file


def catalog_of(folder, header, body="Do it."):
    return Catalog([write_agent(folder / "helper.md", header, body)], builtins=False)


def agent_of(folder, header, body="Do it."):
    catalog = catalog_of(folder, header, body)
    assert not catalog.problems
    return catalog.agents[0]


def problem_of(folder, header, body="Do it."):
    catalog = catalog_of(folder, header, body)
    assert not catalog.agents
    return catalog.problems[0].reason
