"""The base of every struct here."""

import msgspec


class Value(msgspec.Struct, frozen=True, rename="kebab", omit_defaults=True):
    """A value is immutable, with kebab-case keys on the wire. A field left at its default is not written."""
