"""Agent files: finding them and reading them."""
