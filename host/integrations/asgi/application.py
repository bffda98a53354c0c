"""The routes, and what each kind of failure looks like from outside."""

from collections.abc import Iterable

import pydantic
from loguru import logger
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from retinue.hosting.host import Host
from retinue.integrations.asgi.agent import Agent
from retinue.integrations.asgi.console import Console
from retinue.integrations.asgi.guard import OPERATOR, Authenticate, Guard, refusal, visitor_of
from retinue.protocol.limits import check_switches
from retinue.stores.base import NotFound, StoreUnreachable, TranscriptError

LARGEST_BODY = 64 << 20  # bytes


def app(
    host: Host, *, authenticate: Authenticate, origins: Iterable[str] = (), owners_approve: bool | None = None
) -> Starlette:
    """Make an ASGI application with AG-UI at `/agent` and the console at `/`. Mount it under any prefix.

    `authenticate(request)`, sync or async, gives an owner, `OPERATOR`, or `None` to refuse. `origins` are
    the other sites whose pages may post, such as `https://shop.example`. By default an owner approves all but
    the calls that reach the server's shell, files or network, which wait for an operator. `owners_approve`
    lets an owner approve every call, or none. The caller opens and closes `host`.
    """
    if host.store is None:
        raise ValueError("the web application needs a Host with a store")
    if not callable(authenticate):
        raise TypeError("authenticate must be a function from a request to an owner, OPERATOR or None")
    check_switches(owners_approve=owners_approve)
    agent, console = Agent(host, host.store, owners_approve), Console(host, host.store)
    return Starlette(
        routes=[
            Route("/agent", agent.run, methods=["POST"]),
            Route("/agent/stop", agent.stop, methods=["POST"]),
            Route("/", console.conversations),
            Route("/inbox", console.inbox),
            Route("/conversation", console.conversation),
            Route("/conversation", console.act, methods=["POST"]),
            Route("/usage", console.usage),
        ],
        middleware=[Middleware(Guard, authenticate, {origins} if isinstance(origins, str) else set(origins))],
        exception_handlers=dict.fromkeys((HTTPException, TranscriptError, pydantic.ValidationError), _refuse),
        max_body_size=LARGEST_BODY,
    )


async def _refuse(request: Request, error: Exception) -> Response:
    match error:
        case HTTPException():
            return refusal(error)
        case NotFound():
            return refusal(HTTPException(404, "there is no such conversation"))
        case pydantic.ValidationError():
            fault = error.errors()[0]
            place = ".".join(map(str, fault["loc"])) or "the body"
            return refusal(HTTPException(422, f"{place}: {fault['msg']}"))
    logger.error("A request failed in the store: {}", error)
    detail = str(error) if visitor_of(request) is OPERATOR else "the conversation cannot be reached"
    return refusal(HTTPException(503 if isinstance(error, StoreUnreachable) else 500, detail))
