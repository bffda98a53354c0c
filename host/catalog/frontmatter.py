"""An agent file's two parts: the fields between the fences, and the body after them."""

import re
import textwrap

from retinue.catalog import lenient, strict
from retinue.catalog.fields import PROSE, RESTRICTIONS, Data, Field, Fields, canonical
from retinue.catalog.files import CatalogError
from retinue.catalog.tool_names import looks_like_a_list

_PREAMBLE = re.compile(r"(?:[^\S\n]*+\n|\ufeff|[ \t]*+(?><!--.*?-->))*+", re.DOTALL)
_OPENING = re.compile(r"([ \t]*+)-{3,}+(?:ya?ml)?[^\S\n]*+\n")
_FENCE = re.compile(r"^-{3,}+[^\S\n]*+$", re.MULTILINE)


def read(text: str) -> tuple[list[Field], str]:
    """Gives the fields in their order, repeated keys included, and the body."""
    header, body = split(text)
    fields = _read_header(header)
    for line in _restrictions_beyond(fields, stray := _stray_fields(body)):
        if looks_like_a_list(stray[line.end() : line.end() + 200]):
            raise CatalogError(
                f"`{line['key']}:` stands after the closing `---`; move it into the frontmatter"
            )
    return fields, body


def read_optional(text: str) -> tuple[Fields, str]:
    """Reads a skill, a command or a rule, which needs no frontmatter."""
    try:
        header, body = split(text)
    except CatalogError:
        return Fields(()), text.strip()
    return Fields(_read_header(header)), body


def split(text: str) -> tuple[str, str]:
    preamble = _PREAMBLE.match(text)
    opening = _OPENING.match(text, preamble.end() if preamble else 0)
    if opening is None:
        raise CatalogError("no frontmatter: the file must start with a `---` line")
    rest, indent = text[opening.end() :], opening[1]
    closing = _FENCE.search(rest)
    if indent:
        indented = re.search(rf"^{indent}-{{3,}}+[^\S\n]*+$", rest, re.MULTILINE)
        if indented and (closing is None or indented.start() < closing.start()):
            rest = "\n".join(line.removeprefix(indent) for line in rest.split("\n"))
            closing = _FENCE.search(rest)
    if closing is None:
        raise CatalogError("the frontmatter has no closing `---` line")
    return textwrap.dedent(rest[: closing.start()]), rest[closing.end() :].strip()


def _read_header(header: str) -> list[Field]:
    fields = _read_yaml(header)
    # An unclosed quote can swallow the `tools:` line and still be YAML.
    return lenient.read(header) if fields is None or _restrictions_beyond(fields, header) else fields


def _read_yaml(header: str) -> list[Field] | None:
    root = strict.compose(header)
    if root is None or not strict.is_mapping(root):
        return None
    expansion = strict.Expansion()
    ends = [key.start_mark.index for key, _ in root.value[1:]] + [len(header)]
    fields: list[Field] = []
    merged: list[Field] = []
    for (key_node, node), end in zip(root.value, ends, strict=False):
        key, value = str(expansion.data(key_node)), expansion.data(node)
        written = header[key_node.end_mark.index : end].partition(":")[2]
        if key == "<<":
            merged += _merged(value)
            continue
        if ":" in key and lenient.KEY_LINE.match(key):  # `tools:Read, Bash(git: *)`
            return None
        # YAML ends a line at these marks, which come with pasted text; an editor does not.
        if written.endswith(("\x85", "\u2028", "\u2029")) and canonical(key) in PROSE:
            return None
        if canonical(key) in PROSE and not getattr(root, "flow_style", False):
            is_plain = isinstance(value, str) and not node.style
            is_alias = node.start_mark.index < key_node.start_mark.index
            cut_short = is_plain and ("#" in written or written.lstrip().startswith("&"))
            if not is_alias and (cut_short or not isinstance(value, str)):
                value = lenient.prose(canonical(key), written)
        fields.append((key, value))
    own = {key for key, _ in fields}
    return fields + [(key, value) for key, value in merged if key not in own]


def _merged(value: Data) -> list[Field]:
    if isinstance(value, list):
        return [field for item in value for field in _merged(item)]
    if isinstance(value, dict):
        return [field for field in value.items() if field[0] != "<<"] + _merged(value.get("<<", ""))
    return []


def _restrictions_beyond(fields: list[Field], text: str) -> list[re.Match[str]]:
    """Finds the lines of `text` that restrict tools under a key that `fields` lacks."""
    missing = RESTRICTIONS - {canonical(key) for key, _ in fields}
    return [line for line in lenient.KEY_LINE.finditer(text) if canonical(line["key"]) in missing]


def _stray_fields(body: str) -> str:
    """Gives the start of the body if it looks like frontmatter that an early `---` has cut off."""
    before, *after = _FENCE.split(body, maxsplit=2)
    if not before and len(after) == 2:
        return after[0]
    if not after or "```" in before:
        before = before.partition("\n\n")[0] if lenient.KEY_LINE.match(before) else ""
    # Lower case only: "Tools: use Read first" is a fair thing for instructions to say.
    return re.sub(r"(?m)^[*A-Z].*", "", before)
