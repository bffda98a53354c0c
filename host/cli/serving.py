"""`retinue serve`. Its stdin and stdout belong to the MCP client."""

import contextlib

from retinue.cli import remembering, sessions, streams
from retinue.cli.hosting import Plan
from retinue.cli.options import Options
from retinue.cli.places import Places
from retinue.cli.signals import Interrupts
from retinue.integrations.mcp import serve_host


def serve(options: Options, session: str | None) -> int:
    plan = Plan(options)
    plan.warn()
    for warning in plan.settings.warnings():
        streams.tell(f"retinue: {warning}")

    async def main() -> int:
        async with plan.mcp_tools(None) as tools:
            place.begin(remembering.to_meta(plan.options))
            streams.tell(f"Serving MCP on stdin and stdout. Session: {place.name}")
            try:
                await serve_host(
                    lambda on_permission: plan.host(on_permission, tools, place.store),
                    session=place.file,
                    id=place.id if place.store else None,
                )
            except RuntimeError as error:
                streams.tell(f"retinue: {error}")
                return streams.FAILED
            finally:
                sessions.tell_of_worktrees(place)
        return streams.COMPLETED

    with contextlib.closing(Places(None)) as places:
        place = places.named(session)
        return Interrupts().run(main)
