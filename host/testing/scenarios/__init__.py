"""The scenarios that `retinue simulate` runs: generated ones, and small ones to explore in full."""
