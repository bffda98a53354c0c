"""The toolset for small models."""
