"""`retinue serve`, whose stdin and stdout belong to an MCP client, and `retinue console`."""

import asyncio
import contextlib
import secrets
import socket
from pathlib import Path
from typing import Any, NoReturn

from retinue.cli import remembering, sessions, streams, vouching
from retinue.cli.options import Options
from retinue.cli.places import Places
from retinue.cli.plan import Plan, as_bad_usage
from retinue.cli.signals import Interrupts
from retinue.cli.streams import UsageError, tell
from retinue.hosting.host import Host
from retinue.integrations.extras import needs_extra
from retinue.integrations.mcp import serve_host


def serve_mcp(options: Options, places: Places) -> int:
    plan, place = Plan(options), places.named(options.session)
    vouching.require_trust(place, options)
    plan.warn()
    for warning in plan.settings.warnings():
        streams.warn(warning)

    async def main() -> int:
        async with plan.mcp_tools(None) as tools:
            place.begin(remembering.to_meta(plan.options))
            vouching.remember_root(place, plan.root)
            tell(f"Serving MCP on stdin and stdout. Session: {place.name}")
            try:
                await serve_host(lambda ask: plan.host(ask, tools, place.store), **place.keywords)
            except RuntimeError as error:
                streams.warn(str(error))
                return streams.FAILED
            finally:
                vouching.remember_as_own(place, options)
                sessions.tell_of_worktrees(place)
        return streams.COMPLETED

    return Interrupts().run(main)


class _NoModel:
    name = "none"

    async def complete(self, *_: object) -> NoReturn:
        raise RuntimeError("the console runs no agent")


def serve_console(address: str | None, places: Places, port: int) -> None:
    """Serves with a token in each address, since a cookie would go to every server on this machine."""
    with as_bad_usage():
        from retinue.integrations import asgi

        with needs_extra("asgi"):
            import uvicorn
            from starlette.routing import Mount, Router
    if address and "://" not in address and not Path(address).expanduser().is_dir():
        raise UsageError(f"there is no store at {address}")
    token = secrets.token_urlsafe(24)

    def authenticate(request: Any) -> Any:
        given = request.path_params.get("token", "")
        return asgi.OPERATOR if secrets.compare_digest(given.encode(), token.encode()) else None

    async def main() -> None:
        async with Host(_NoModel(), store=places.store, workspace=False, worker=True, max_active=0) as host:
            await host.conversations(limit=1)  # so that a store that is out of reach is named now
            console = asgi.app(host, authenticate=authenticate)
            routes = Router([Mount("/{token}", console), Mount("", console)])
            config = uvicorn.Config(routes, log_level="warning", lifespan="off", timeout_graceful_shutdown=1)
            tell(f"The console is at http://127.0.0.1:{listener.getsockname()[1]}/{token}/")
            await uvicorn.Server(config).serve([listener])

    with socket.create_server(("127.0.0.1", port)) as listener, contextlib.suppress(KeyboardInterrupt):
        asyncio.run(main())
