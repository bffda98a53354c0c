"""The client of the Model Context Protocol. Its public names are in `retinue.integrations.mcp`."""
