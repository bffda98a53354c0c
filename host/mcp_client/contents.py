"""What a server sends, made fit for a model: its list of tools, and their results."""

import base64
import json
from typing import Any

import pydantic
from mcp import types
from mcp.types.methods import validate_server_result

from retinue.mcp_client import wording
from retinue.protocol import Attachment
from retinue.protocol.text import one_line


def usable_tools(page: dict[str, Any], version: str) -> tuple[dict[str, Any], dict[str, str]]:
    """Gives a page of `tools/list` without the tools that cannot be called, and the reason for each."""
    if not isinstance(page.get("tools"), list):
        return page, {}
    kept, left_out = [], {}
    for tool in page["tools"]:
        if fault := _fault({**page, "tools": [tool]}, version):
            left_out[one_line(str(tool.get("name") if isinstance(tool, dict) else tool), 80)] = fault
        else:
            kept.append(tool)
    return {**page, "tools": kept}, left_out


def _fault(page_of_one: dict[str, Any], version: str) -> str | None:
    try:
        validate_server_result("tools/list", version, page_of_one)
        [tool] = types.ListToolsResult.model_validate(page_of_one, by_name=False).tools
    except pydantic.ValidationError as error:
        faults = [each for each in error.errors() if "tools" in each["loc"]]  # others are the page's own
        if not faults:
            return None
        place = faults[0]["loc"][faults[0]["loc"].index("tools") + 2 :]
        return one_line(f"{'.'.join(map(str, place)) or 'its entry'} is not valid ({faults[0]['msg']})", 200)
    if tool.execution and tool.execution.task_support == "required":
        return "it runs only as an MCP task, which Retinue does not support"
    return None


def contents_of(result: types.CallToolResult) -> tuple[str, tuple[Attachment, ...]]:
    parts: list[str] = []
    attachments: list[Attachment] = []

    def attach(kind: str, media_type: str | None, encoded: str) -> None:
        try:
            attachments.append(Attachment(base64.b64decode(encoded)))
        except ValueError:
            parts.append(wording.left_out(kind, media_type))

    for block in result.content:
        match block:
            case types.TextContent(text=text):
                parts.append(text)
            case types.EmbeddedResource(resource=types.TextResourceContents(text=text)):
                parts.append(text)
            case types.EmbeddedResource(resource=types.BlobResourceContents() as resource):
                attach("binary", resource.mime_type, resource.blob)
            case types.ResourceLink():
                parts.append(wording.link(block.name, block.uri))
            case types.ImageContent() | types.AudioContent():
                attach(block.type, block.mime_type, block.data)
    if result.structured_content is not None and not _is_said(result.structured_content, parts):
        parts.append(json.dumps(result.structured_content, ensure_ascii=False, separators=(",", ":")))
    return "\n".join(parts).encode(errors="replace").decode(), tuple(attachments)


def _is_said(structured: object, parts: list[str]) -> bool:
    """Whether the text repeats the structured result: whole, as the one value in it, or item by item."""
    values = [_parsed(part) for part in parts]
    forms = [structured]
    if isinstance(structured, dict) and len(structured) == 1:
        forms += structured.values()
    return bool(parts) and any(form in (*parts, *values, parts, values) for form in forms)


def _parsed(text: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text
