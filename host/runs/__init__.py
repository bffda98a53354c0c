"""A run: its events, its spend, its clock and its completion bus."""
