"""The `agent` dialect, and the `Host` that wires everything together."""
