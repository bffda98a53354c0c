"""YAML, read by PyYAML within limits and with every scalar left as text."""

from __future__ import annotations

from typing import TYPE_CHECKING

from retinue.catalog.fields import Data
from retinue.catalog.files import MAX_FILE_BYTES, CatalogError

if TYPE_CHECKING:
    import yaml

MAX_DEPTH = 64
MAX_VALUES = 20_000

_TOO_DEEP = f"the frontmatter is nested deeper than the limit of {MAX_DEPTH} levels"
_TOO_MANY = f"the frontmatter holds more than the limit of {MAX_VALUES:,} values"
_ALIAS_BOMB = f"YAML aliases expand the frontmatter past the limit of {MAX_VALUES:,} values or 1 MiB"


def compose(text: str, *, aliases: bool = True) -> yaml.Node | None:
    """Gives the document's tree, or None if it is not YAML."""
    import yaml

    loader = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
    depth = values = 0
    try:
        # The events come first: building the tree recurses, and in C that overflows the stack.
        for event in yaml.parse(text, Loader=loader):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            values += isinstance(event, yaml.NodeEvent)
            if depth > MAX_DEPTH:
                raise CatalogError(_TOO_DEEP)
            if values > MAX_VALUES:
                raise CatalogError(_TOO_MANY)
            # YAML reads `!Bash` as a tag on nothing; its author meant text.
            if (getattr(event, "tag", None) or "").startswith("!"):
                return None
            if not aliases and isinstance(event, yaml.AliasEvent):
                return None
        node: yaml.Node | None = yaml.compose(text, Loader=loader)
    except CatalogError:
        raise
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        # The last two come from an escape that is no character.
        # libyaml scans ahead of its events, and may meet its own limit first.
        if "nesting depth" in (getattr(error, "problem", None) or ""):
            raise CatalogError(_TOO_DEEP) from error
        return None
    return node


class Expansion:
    """Turns the nodes of one document into plain data, counting what its aliases multiply."""

    def __init__(self) -> None:
        self._values = 0
        self._characters = 0

    def data(self, node: yaml.Node, depth: int = 1) -> Data:
        self._values += 1
        self._characters += len(node.value) if isinstance(node.value, str) else 0
        if self._values > MAX_VALUES or self._characters > MAX_FILE_BYTES:
            raise CatalogError(_ALIAS_BOMB)
        if isinstance(node.value, str):
            return node.value
        if depth > MAX_DEPTH:
            raise CatalogError(_TOO_DEEP)
        if is_mapping(node):
            return {str(self.data(key, depth + 1)): self.data(value, depth + 1) for key, value in node.value}
        return [self.data(item, depth + 1) for item in node.value]


def is_mapping(node: yaml.Node) -> bool:
    import yaml

    return isinstance(node, yaml.MappingNode)


def value_of(written: str) -> Data | None:
    """Reads the text after one key's colon as YAML. It gives None if that is not one value."""
    root = compose(f"key: {written}\n", aliases=False)
    if root is None or len(root.value) != 1:
        return None
    return Expansion().data(root.value[0][1])
