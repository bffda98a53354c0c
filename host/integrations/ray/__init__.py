"""Children on other machines: Ray places and runs them, and the four actors stay with the parent."""

from retinue.integrations.extras import needs_extra

with needs_extra("ray"):
    from retinue.integrations.ray.pool import RayPool
    from retinue.integrations.ray.worker import worker_system

__all__ = ["RayPool", "worker_system"]
