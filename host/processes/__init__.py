"""Starting other programs, so that they get no secret, stay in their sandbox, and end when we do."""
