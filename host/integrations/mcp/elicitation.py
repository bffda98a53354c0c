"""What an application needs to answer an MCP server's questions."""

from retinue.mcp_client.elicitation import Elicitation, OnElicit

__all__ = ["Elicitation", "OnElicit"]
