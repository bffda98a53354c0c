"""A `Host` on the web: AG-UI for its users, and a console for its operators."""

from retinue.integrations.extras import needs_extra

with needs_extra("asgi"):
    from retinue.integrations.asgi.application import app
    from retinue.integrations.asgi.guard import OPERATOR

__all__ = ["OPERATOR", "app"]
