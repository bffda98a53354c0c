"""`Host`, which wires agents, tools, permissions and a store together."""
