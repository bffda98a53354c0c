"""Who may ask, and from where. Every request passes here before any route sees it."""

import enum
import inspect
from collections.abc import Awaitable, Callable, Collection

from loguru import logger
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send


class Role(enum.Enum):
    OPERATOR = "operator"


OPERATOR = Role.OPERATOR  # may see and steer every conversation
Visitor = str | Role
Authenticate = Callable[[Request], Visitor | Awaitable[Visitor | None] | None]
_VISITOR = "retinue.visitor"


class Guard:
    def __init__(self, app: ASGIApp, authenticate: Authenticate, origins: Collection[str]) -> None:
        self._app, self._authenticate, self._origins = app, authenticate, origins

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            try:
                scope = {**scope, _VISITOR: await self._admit(Request(scope))}
            except HTTPException as error:
                return await refusal(error)(scope, receive, send)
        return await self._app(scope, receive, send)

    async def _admit(self, request: Request) -> Visitor:
        found = self._authenticate(request)
        visitor = await found if inspect.isawaitable(found) else found
        if not visitor:
            raise HTTPException(401, "you are not logged in")
        if not isinstance(visitor, Visitor):
            logger.error("authenticate must give text, OPERATOR or None, not {}", type(visitor).__name__)
            raise HTTPException(401, "the application did not name you as text")
        if request.method not in ("GET", "HEAD"):
            if self._is_foreign(request.headers):
                raise HTTPException(403, "the request came from another site, which `origins` does not name")
            # No form can have this type, so even a browser that names no origin has to ask first.
            media_type = request.headers.get("content-type", "").partition(";")[0]
            if media_type.strip().lower() != "application/json":
                raise HTTPException(415, "the body must have the type application/json")
        return visitor

    def _is_foreign(self, headers: Headers) -> bool:
        if (origin := headers.get("origin")) in self._origins:
            return False
        if site := headers.get("sec-fetch-site"):
            return site != "same-origin"
        return origin is not None and origin.partition("://")[2] != headers.get("host")


def visitor_of(request: Request) -> Visitor:
    visitor: Visitor = request.scope[_VISITOR]
    return visitor


def refusal(error: HTTPException) -> Response:
    return JSONResponse({"detail": error.detail}, error.status_code, error.headers)
