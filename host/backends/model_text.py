"""Text as models write it, which may not be valid Unicode."""


def well_formed(text: str) -> str:
    """Joins surrogate pairs that arrived in two pieces, and replaces lone ones, which cannot be stored."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
