"""Claude's messages protocol, and the services that speak it."""
