"""Checking JSON against a JSON Schema. jsonschema is slow to import, so that waits for the first use."""

from itertools import islice
from typing import Any

from retinue.protocol.text import describe, one_line

_PROBLEMS_NAMED = 5


def schema_problem(schema: Any) -> str | None:
    """Says why `schema` is no JSON Schema, or gives None if it is one."""
    import jsonschema

    if not isinstance(schema, dict):
        return "it is not a JSON object"
    try:
        jsonschema.validators.validator_for(schema).check_schema(schema)
    except jsonschema.SchemaError as error:
        return one_line(error.message, 200)
    except Exception as error:  # as from a `$schema` that is no text
        return one_line(describe(error), 200)
    return None


def misfit(value: Any, schema: dict[str, Any]) -> str | None:
    """Says how `value` fails to fit `schema`, or gives None if it fits."""
    import jsonschema
    import referencing

    # An empty registry keeps a `$ref` from being fetched over the network.
    validator = jsonschema.validators.validator_for(schema)(schema, registry=referencing.Registry())
    try:
        errors = list(islice(validator.iter_errors(value), _PROBLEMS_NAMED))
    except Exception as error:  # an unresolvable `$ref`, or a number too large to divide
        return f"the schema cannot be applied ({one_line(describe(error), 200)})"
    return "; ".join(f"{error.json_path}: {one_line(error.message, 200)}" for error in errors) or None
