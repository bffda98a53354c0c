"""The real actors and host on one thread, in virtual time, with the order of messages chosen."""
