"""A job of two stages with an approval between them, as a function or as a script, for `crashing`."""

import contextlib
import os
import signal
import threading
from pathlib import Path

from retinue import Budget, Tools
from retinue.stores import FileStore, PostgresStore
from retinue.testing import Scripted

from support.coded import led_by
from support.projects import tool
from support.tenants import service

SCRIPT = """
found = await map("worker", [f"item {n}" for n in range(ITEMS)])
await call("sign")
checked = await map("worker", [each.text for each in found])
sum([each.text == f"did did item {n}" for n, each in enumerate(checked)])
"""


async def life(folder, dsn, kind, items, last_prompt, delay):
    """It is killed `delay` seconds after it reaches `last_prompt`, "start" or "approval"."""
    folder = Path(folder)

    def note(name, line):
        with (folder / name).open("a") as file:
            print(os.getpid(), line, file=file)

    def reach(point):
        if point == last_prompt:
            threading.Timer(delay, os.kill, (os.getpid(), signal.SIGKILL)).start()

    async def model(request):
        prompt, last = request.messages[1].content, request.messages[-1]
        if prompt == "go":
            script = SCRIPT.replace("ITEMS", str(items))
            return last.content if last.role == "tool" else [tool("workflow", script=script)]
        note("requests", prompt)
        reach(prompt)
        return f"did {prompt}"

    async def sign() -> str:
        """Sign the findings."""
        note("effects", "signed")
        return "signed"

    async def approve(request):
        reach("approval")
        return "once"

    async def lead(run, prompt):
        found = await run.map("worker", (f"item {n}" for n in range(items)))
        await run.call("sign")
        checked = await run.map("worker", (each.text for each in found))
        return sum(each.text == f"did did item {n}" for n, each in enumerate(checked))

    options = led_by(lead) if kind == "code" else {"scripts": True, "allow": ["workflow"]}
    options |= {"tools": Tools(sign), "on_permission": approve, "budget": Budget(max_agents=2 * items)}
    with contextlib.closing(PostgresStore(dsn, lease=1) if dsn else FileStore(folder / "store")) as store:
        host = service(Scripted(model), store=store, **options)
        async with host, host.conversation(id=folder.name) as chat:
            run = chat.resume() if chat.messages else chat.run("go")
            reach("start")
            result = await run.result
    return {"ending": [result.outcome, result.text, len(result.denials)]}
