"""What every protocol does to a conversation and its tools before it sends them."""
