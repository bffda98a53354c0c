"""Children on other machines: Ray places and runs them, and the four actors stay with the parent."""

from importlib.util import find_spec as _find_spec

if _find_spec("ray") is None:
    raise ImportError(
        "This needs an extra. In Retinue's source folder, run: pip install '.[ray]'", name="ray"
    )

from retinue.integrations.ray.pool import RayPool
from retinue.integrations.ray.worker import worker_system

__all__ = ["RayPool", "worker_system"]
