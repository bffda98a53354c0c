"""The host side of the actors: the system, its port, and futures."""
