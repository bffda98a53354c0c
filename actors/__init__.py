"""The four actors' logic, and the pykka shell that hosts it."""
