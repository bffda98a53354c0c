"""The sandbox around a command: what it may touch, and the programs of Linux and macOS that see to that."""
