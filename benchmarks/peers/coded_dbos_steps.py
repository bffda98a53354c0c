"""DBOS at its cheapest: each job is only a step of the parent, so it has no steps or identity of its own."""

import workload  # isort: skip

import functools

from coded_dbos import contestant

if __name__ == "__main__":
    workload.main_durable(functools.partial(contestant, as_steps=True))
