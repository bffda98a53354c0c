"""A support desk for many users, on any number of replicas. docs/service.md shows how to talk to it.

    python examples/service/app.py [--store FOLDER|postgresql://...] [--port 8000]

It needs `fastapi`, the extra `asgi`, and no key. For a real model, set RETINUE_MODEL to a spec.
There is no login: it believes the header X-User, and whoever calls the bank's webhook.
"""

import argparse
import contextlib
import gc
import os
from datetime import timedelta
from urllib.parse import urlencode

import uvicorn
from fastapi import FastAPI
from stand_in import stand_in

from retinue import AgentType, Budget, Host, Later, Tools, current_run
from retinue.integrations import asgi
from retinue.stores import FileStore, PostgresStore


async def find_order(number: str) -> str:
    """Look one of the customer's orders up."""
    return f"Order {number} of {current_run().owner} is nine days late."


async def refund(number: str) -> Later:
    """Have the bank pay back one of the customer's orders."""
    run = current_run()
    # A bank would take the call's key as its idempotency key, which makes this safe to repeat.
    hook = urlencode({"conversation": run.conversation_id, "key": run.call_key, "order": number})
    print(f"The bank is to call /paid?{hook}", flush=True)
    return Later(timeout=timedelta(days=3))


def create_app(model, store, system=None) -> FastAPI:
    tools = Tools(find_order, refund, safe_to_repeat=["find_order", "refund"])
    host = Host(
        model,
        store=store,
        system=system,
        worker=True,
        workspace=False,
        instructions="You run a shop's support desk. Have the clerk look into orders that are late.",
        agents=[AgentType("clerk", "Looks into an order.", instructions="Refund it if late.", tools=[tools])],
        allow=["find_order"],
        on_permission=lambda request: "later",
        budget=Budget(max_total_tokens=100_000),
    )

    @contextlib.asynccontextmanager
    async def lifespan(_):
        async with host:  # leaving it hands every run to the other replicas
            yield

    app = FastAPI(lifespan=lifespan)

    @app.post("/paid")
    async def paid(conversation: str, key: str, order: int) -> bool:
        async with host.conversation(id=conversation, keep_running=True) as chat:
            return await chat.settle(key, f"Order {order} is refunded.")

    # Each customer confirms their own refund. With owners_approve=False, only an operator could.
    app.mount("/", asgi.app(host, authenticate=lambda request: request.headers.get("X-User")))
    return app


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--store", default="service-state", help="a folder, or a postgresql:// address")
    parser.add_argument("--port", type=int, default=8000)
    given = parser.parse_args()
    with contextlib.closing((PostgresStore if "://" in given.store else FileStore)(given.store)) as store:
        app = create_app(os.environ.get("RETINUE_MODEL") or stand_in(), store)
        gc.freeze()
        gc.set_threshold(50_000)  # a busy server would look for cycles far too often
        # A stream may last as long as its run, and its client will connect again.
        uvicorn.run(app, port=given.port, timeout_graceful_shutdown=1, access_log=False)
