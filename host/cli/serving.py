"""`retinue serve`. Its stdin and stdout belong to the MCP client."""

from pathlib import Path

from retinue.cli import sessions, streams
from retinue.cli.hosting import Plan, mcp_tools
from retinue.cli.options import Options
from retinue.cli.signals import Interrupts
from retinue.integrations.mcp import serve_host
from retinue.transcript.session import Session


def serve(options: Options, path: Path | None) -> int:
    plan = Plan(options)
    plan.warn()

    async def main() -> int:
        async with mcp_tools(options.mcp_config, None) as tools:
            with Session(path or sessions.new_path(), meta=sessions.to_meta(plan.options)) as session:
                streams.tell(f"Serving MCP on stdin and stdout. Session: {session.path}")
                try:
                    await serve_host(lambda on_permission: plan.host(on_permission, tools), session=session)
                except RuntimeError as error:
                    streams.tell(f"retinue: {error}")
                    return streams.FAILED
                finally:
                    sessions.tell_of_worktrees(session)
        return streams.COMPLETED

    return Interrupts().run(main)
