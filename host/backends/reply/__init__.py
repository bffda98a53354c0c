"""What every protocol needs to put a reply together from a stream."""
