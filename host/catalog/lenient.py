"""Frontmatter that is not YAML, read as its author meant it.

The text is cut into fields at keys in column 0, and each field is read alone, so that a stray
colon in the description cannot cost the file its tool list.
"""

import bisect
import re
import textwrap

from retinue.catalog import strict
from retinue.catalog.fields import COMMON, ONE_WORD, PROSE, RESTRICTIONS, USED, Data, Field, canonical
from retinue.catalog.files import CatalogError
from retinue.catalog.tool_names import looks_like_a_list, our_name

MAX_FIELDS = 1_000

# Also `"tools":`, `**Tools:**`, `tools :`, `tools = ` and a full-width colon.
_KEY = r"""["'*]{0,2}(?P<key>[A-Za-z_][\w.-]{0,63}(?: (?i:tools|turns))?)["'*]{0,2}[^\S\n]{0,8}"""
_KEY += r"(?::\*\*(?=\s)|[:=\uff1a])"
KEY_LINE = re.compile(f"^{_KEY}", re.MULTILINE)
_INDENTED_KEY = re.compile(rf"^(?:[^\S\n]++(?:- )?|- ){_KEY}(?P<rest>.*+(?:\n[ \t]*+-.*)?)", re.MULTILINE)
_NO_COLON = re.compile(r"^(?P<key>tools|disallowedTools)[\s\[;-]++(?P<first>[A-Z]\w*)", re.MULTILINE)
_EXAMPLE = re.compile(r"<example>(?:(?!</?example>).)*+</example>", re.DOTALL)
_COMMENT = re.compile(r"(?<!\S)#.*")
_BLOCK_MARK = re.compile(r"[|>][+\-\d]{0,2}[ \t]*+(?:#.*)?(?:\n|\Z)")
_LOOSE_PARAGRAPH = re.compile(r"\n[ \t]*+\n(?=[^\s*#-])")


def read(header: str) -> list[Field]:
    if re.search(r"^<<[ \t]*:", header, re.MULTILINE):
        raise CatalogError("the frontmatter uses a merge key (`<<`) but is not valid YAML")
    for line in _NO_COLON.finditer(header):
        if our_name(line["first"]):
            raise CatalogError(f"`{line['key']}` lacks its colon")
    starts = _field_starts(header)
    if len(starts) > MAX_FIELDS:
        raise CatalogError(f"the frontmatter has more than the limit of {MAX_FIELDS:,} keys")
    edges = [start.start() for start in starts] + [len(header)]
    written = [
        (start["key"], header[start.end() : end]) for start, end in zip(starts, edges[1:], strict=True)
    ]
    _refuse_indented_restrictions(header[: edges[0]], written)
    return [(key, _value(canonical(key), text)) for key, text in written]


def _field_starts(header: str) -> list[re.Match[str]]:
    example_edges = [edge for example in _EXAMPLE.finditer(header) for edge in example.span()]
    lines = [
        (line, canonical(line["key"]), bisect.bisect(example_edges, line.start()) % 2 == 1)
        for line in KEY_LINE.finditer(header)
    ]
    outside_examples = {key for _, key, in_example in lines if not in_example}
    starts = []
    in_description = False
    for line, key, in_example in lines:
        if in_example:
            # Probably part of the example, but a restriction is not dropped on a guess.
            starts_field = key in RESTRICTIONS and key not in outside_examples
        elif in_description:
            # A misspelt `tools` becomes a field too, so that it is listed among the ignored keys.
            is_likely = (key in COMMON or "tool" in key) and line["key"][0].islower()
            starts_field = key in USED or is_likely
        else:
            starts_field = True
        if starts_field:
            starts.append(line)
            in_description = key == "description"
    return starts


def _refuse_indented_restrictions(preamble: str, written: list[tuple[str, str]]) -> None:
    """Refuses an indented `tools:` line, which would otherwise pass for part of the field above."""
    missing = RESTRICTIONS - {canonical(key) for key, _ in written}
    # Under a key with a blank value or a block mark, indented lines are where they belong.
    above = [text for _, text in written if text.partition("\n")[0].strip(" \t|>+-")]
    above += [text for key, text in written if canonical(key) in RESTRICTIONS]
    for text in (preamble, *(f":{text}" for text in above)):
        for line in _INDENTED_KEY.finditer(_EXAMPLE.sub("", text)):
            if canonical(line["key"]) in missing and looks_like_a_list(line["rest"]):
                raise CatalogError(f"`{line['key']}:` is indented; start it in column 0")


def _value(key: str, written: str) -> Data:
    if key in PROSE:
        return prose(key, written)
    if (
        key in ("tools", "allowedtools")
        and _COMMENT.sub("", listed := _LOOSE_PARAGRAPH.split(written)[0]).strip()
    ):
        written = listed  # A tool that a later paragraph mentions is not granted.
    if (value := strict.value_of(written)) is not None:
        return value
    if key == "briefing":
        nested = KEY_LINE.split(re.sub(r"(?m)^[ \t]+", "", written))
        pairs = zip(nested[1::2], nested[2::2], strict=True)
        return {name: _COMMENT.sub("", text).strip() for name, text in pairs}
    if key not in USED:
        return written.strip()
    text = _COMMENT.sub("", written).strip()
    if mark := _BLOCK_MARK.match(text):
        text = text[mark.end() :].strip()
    return _unquoted(text.partition("\n")[0].strip()) if key in ONE_WORD else text


def prose(key: str, written: str) -> str:
    """Reads a name or a description, in which `#`, `:` and brackets are usually just text."""
    text = written.strip()
    if text.startswith(('"', "'", "|", ">")) and isinstance(value := strict.value_of(written), str):
        return value
    if mark := _BLOCK_MARK.match(text):
        return textwrap.dedent(text[mark.end() :]).strip()
    first, _, rest = written.partition("\n")
    lines = rest.split("\n")
    while lines and (lines[-1].startswith("#") or not lines[-1].strip()):
        lines.pop()
    # A name is short, so ` # ` ends it. In a description only a comment set well apart does.
    first = re.split(r"\s# " if key == "name" else r"\s\s# ", first, maxsplit=1)[0]
    text = "\n".join([first.strip(), textwrap.dedent("\n".join(lines))]).strip()
    return _unquoted(text.partition("\n")[0] if key == "name" else text)


def _unquoted(text: str) -> str:
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "\"'" else text
