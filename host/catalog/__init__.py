"""A project's set-up for agents: agent files, plugins, skills, commands and notes."""

from retinue.catalog.agent import Agent
from retinue.catalog.builtins import DEFAULT_AGENT
from retinue.catalog.catalog import Catalog, Problem, Shadowed
from retinue.catalog.files import CatalogError
from retinue.catalog.skills import Skill

__all__ = ["DEFAULT_AGENT", "Agent", "Catalog", "CatalogError", "Problem", "Shadowed", "Skill"]
