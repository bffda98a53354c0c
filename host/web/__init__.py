"""The `web_fetch` tool."""

from retinue.web.fetch import WebFetch

__all__ = ["WebFetch"]
