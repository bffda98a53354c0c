"""One checker for each invariant. They see only what the host sees, so they fit any scenario."""
