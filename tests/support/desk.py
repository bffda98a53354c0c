"""A support desk whose root asks a manager, who asks a clerk, who pays. Its model streams."""

import asyncio

from retinue import AgentType, Host, Tools
from retinue.protocol import Reply, Spent

from support.harness import call
from support.projects import agent

PICTURE = b"\x89PNG\r\n\x1a\n and the rest of it"


def _gist(result):
    return result.content.replace("\n", " ") if result.is_error else result.content.splitlines()[0]


class Desk:
    """`paid` has each amount that was paid. The root does what its newest message says."""

    name = "desk"

    def __init__(self, pause=0.1):
        self.paid, self._pause = [], pause

        async def pay(amount: int, note: str = "") -> str:
            """Pays."""
            self.paid.append(amount)
            return f"Paid {amount}."

        async def edit_file(path: str, old_string: str, new_string: str) -> str:
            """Edits."""
            return "Edited."

        self._tools = Tools(pay, edit_file)

    def host(self, store, system=None, **options):
        usual = {"workspace": False, "worker": True, "on_permission": lambda request: "later"}
        agents = [AgentType("worker", "Does a job.")]
        return Host(self, store=store, system=system, tools=self._tools, agents=agents, **usual | options)

    async def complete(self, request, on_text):
        place, last = [each for each in enumerate(request.messages) if each[1].role == "user"][-1]
        results = [_gist(each) for each in request.messages[place:] if each.role == "tool"]
        order, _, rest = last.content.partition(" ")
        orders = {
            "refund": [agent(f"manage {each}", "worker") for each in rest.split(", ")],
            "manage": [agent(f"pay {rest}", "worker")],
            "pay": [call("pay", amount=7, note=rest)],
            "edit": [call("edit_file", path="a.txt", old_string="one\ntwo", new_string="one\nthree")],
            "ask": [call("ask_user", question=rest)],
        }
        if order == "fail":
            raise ValueError("out of cheese")
        calls = () if results else tuple(orders.get(order, ()))
        attached = [f"I see {each.name}." for each in last.attachments]
        text = "Let me see." if calls else " ".join(results + attached) or f"You said {last.content}"
        for index, word in enumerate(text.split(" ")):
            await asyncio.sleep(self._pause)
            on_text(f" {word}" if index else word)
        return Reply(text, calls, Spent(input_tokens=900, output_tokens=100, cost=0.002))


if __name__ == "__main__":  # as a replica: STORE PORT
    import sys

    import uvicorn

    from retinue.stores import FileStore

    from support.front_end import web

    async def serve(folder, port):
        async with Desk(pause=0.02).host(FileStore(folder)) as host:
            app = web(host, owners_approve=True)  # or an owner's stream would not end at a file's edit
            await uvicorn.Server(uvicorn.Config(app, port=int(port), access_log=False)).serve()

    asyncio.run(serve(*sys.argv[1:]))
