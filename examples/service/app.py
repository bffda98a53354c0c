"""A support desk for many users, on one `Host`. docs/service.md shows how to talk to it.

    python examples/service/app.py [--store FOLDER|postgresql://...] [--port 8000]

It needs `fastapi` and `uvicorn`, and no key. For a real model, set RETINUE_MODEL to a spec.
There is no login: take the user from your own authentication, not from the path.
"""

import argparse
import asyncio
import contextlib
import html
import os
from typing import Annotated

import msgspec
import uvicorn
from fastapi import Body, Depends, FastAPI, Header, HTTPException, Path
from fastapi.responses import HTMLResponse, JSONResponse
from fastapi.sse import EventSourceResponse, ServerSentEvent
from stand_in import stand_in

from retinue import AgentType, Budget, Chat, Host, Tools, TranscriptError, current_run
from retinue.stores import FileStore, PostgresStore

INSTRUCTIONS = (
    "You run a shop's support desk. Have the clerk look into orders, and refund those that are late."
)
TOKENS_A_RUN = {"guest": 2_000}  # by user; all others get 100,000


async def find_order(number: str) -> str:
    """Look one of the customer's orders up."""
    return f"Order {number} of {current_run().deps} is nine days late."


async def refund(number: str) -> str:
    """Pay an order back."""
    return f"Order {number} is refunded to {current_run().deps}."


def options(user: str) -> dict:
    return {"deps": user, "budget": Budget(max_total_tokens=TOKENS_A_RUN.get(user, 100_000))}


def create_app(model, store, system=None) -> FastAPI:
    tools = [Tools(find_order, safe_to_repeat=["find_order"]), refund]
    clerk = AgentType("clerk", "Looks into an order.", instructions="Refund it if it is late.", tools=tools)
    host = Host(
        model,
        store=store,
        system=system,
        workspace=False,
        instructions=INSTRUCTIONS,
        agents=[clerk],
        allow=["find_order"],
        on_permission=lambda request: "later",
    )

    async def take_over():
        """What the last process left, and whatever another replica leaves later."""
        while True:
            with contextlib.suppress(TranscriptError):  # the store is away
                await host.resume_all(options)
            await asyncio.sleep(5)

    @contextlib.asynccontextmanager
    async def lifespan(_):
        async with host:  # leaving it suspends every run
            taking_over = asyncio.create_task(take_over())
            yield
            taking_over.cancel()

    async def conversation(user: Annotated[str, Path(max_length=50)]):
        async with host.conversation(id=user, keep_running=True, **options(user)) as chat:
            yield chat

    # It is left before the response goes out, so what a response acknowledges has been stored.
    Visit = Annotated[Chat, Depends(conversation, scope="function")]
    app = FastAPI(lifespan=lifespan)

    @app.exception_handler(TranscriptError)
    async def unavailable(request, error):
        return JSONResponse({"detail": "another replica has this user, or the store is away"}, 503)

    @app.post("/users/{user}/messages", status_code=202)
    async def send(chat: Visit, text: Annotated[str, Body(embed=True, min_length=1)]):
        chat.send(text)

    @app.get("/users/{user}/events", response_class=EventSourceResponse)
    async def events(
        chat: Annotated[Chat, Depends(conversation)],
        last_event_id: Annotated[str | None, Header(pattern=r"^[0-9]{1,18}(\.[0-9]+)?$")] = None,
    ):
        async for event in chat.events(after=last_event_id):
            yield ServerSentEvent(raw_data=msgspec.json.encode(event).decode(), id=event.cursor)

    @app.get("/users/{user}/prompts")
    async def prompts(chat: Visit):
        return msgspec.to_builtins(await chat.prompts())

    @app.post("/users/{user}/prompts/{id}", status_code=204)
    async def answer(chat: Visit, id: str, reply: Annotated[str, Body(embed=True)]):
        try:
            if not await chat.answer(id, reply):
                raise HTTPException(404, "no such prompt is open")
        except ValueError as error:
            raise HTTPException(422, str(error)) from None

    @app.delete("/users/{user}/agents/{id}", status_code=204)
    async def stop(chat: Visit, id: str):
        if not await chat.stop(id):
            raise HTTPException(404, "no such agent is running")

    @app.get("/", response_class=HTMLResponse)
    async def live_agents():
        rows = [(each.conversation_id, each.agent_id, each.label or "") for each in await host.agents()]
        table = "".join("<tr>" + "".join(f"<td>{html.escape(cell)}" for cell in row) for row in rows)
        head = "<!doctype html><meta http-equiv=refresh content=2><title>Live agents</title>"
        return f"{head}<table><tr><th>User<th>Agent<th>Job{table}</table>"

    return app


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--store", default="service-state", help="a folder, or a postgresql:// address")
    parser.add_argument("--port", type=int, default=8000)
    given = parser.parse_args()
    with contextlib.closing((PostgresStore if "://" in given.store else FileStore)(given.store)) as store:
        app = create_app(os.environ.get("RETINUE_MODEL") or stand_in(), store)
        # Event streams never end by themselves.
        uvicorn.run(app, port=given.port, timeout_graceful_shutdown=1)
