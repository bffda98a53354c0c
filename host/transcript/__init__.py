"""Transcripts: writing them, reading them, and going on from them."""
