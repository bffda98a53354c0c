"""`retinue console`, which serves the console on loopback. It runs no agent, so it needs no model."""

import asyncio
import contextlib
import secrets
import socket
from pathlib import Path
from typing import NoReturn

from retinue.cli.places import Places
from retinue.cli.streams import UsageError, tell
from retinue.hosting.host import Host
from retinue.integrations.extras import needs_extra


class _NoModel:
    name = "none"

    async def complete(self, *_: object) -> NoReturn:
        raise RuntimeError("the console runs no agent")


def serve(address: str | None, port: int) -> None:
    """The token is a part of each address, since a cookie would go to every other server on this machine."""
    try:
        with needs_extra("asgi"):
            import uvicorn
            from starlette.requests import Request
            from starlette.routing import Mount, Router
        from retinue.integrations import asgi
        from retinue.integrations.asgi.guard import Role
    except ImportError as error:
        raise UsageError(str(error)) from None
    if address and "://" not in address and not Path(address).expanduser().is_dir():
        raise UsageError(f"there is no store at {address}")
    token = secrets.token_urlsafe(24)

    def authenticate(request: Request) -> Role | None:
        given = request.path_params.get("token", "")
        return asgi.OPERATOR if secrets.compare_digest(given.encode(), token.encode()) else None

    async def main() -> None:
        async with Host(_NoModel(), store=places.store, workspace=False, worker=True, max_active=0) as host:
            await host.conversations(limit=1)
            console = asgi.app(host, authenticate=authenticate)
            routes = Router([Mount("/{token}", console), Mount("", console)])
            config = uvicorn.Config(routes, log_level="warning", lifespan="off", timeout_graceful_shutdown=1)
            tell(f"The console is at http://127.0.0.1:{listener.getsockname()[1]}/{token}/")
            await uvicorn.Server(config).serve([listener])

    with (
        socket.create_server(("127.0.0.1", port)) as listener,
        contextlib.closing(Places(address)) as places,
        contextlib.suppress(KeyboardInterrupt),
    ):
        asyncio.run(main())
