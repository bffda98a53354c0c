"""A host's conversations: reaching one from any process, and running it in the one that holds it."""
