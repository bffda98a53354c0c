"""Fan-out that is written down: children and calls that a function or a model's script starts."""
