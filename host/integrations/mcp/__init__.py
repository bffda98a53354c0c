"""The Model Context Protocol, both ways. The SDK is slow to import, so that waits for the first use."""

from retinue.integrations.mcp.prompts import ask_client
from retinue.integrations.mcp.serving import mcp_server, serve_host, serve_stdio
from retinue.mcp_client.client import McpTools
from retinue.mcp_client.elicitation import Elicitation

__all__ = ["Elicitation", "McpTools", "ask_client", "mcp_server", "serve_host", "serve_stdio"]
