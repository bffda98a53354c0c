"""A parent whose tool calls the test makes itself, and children that ask it questions."""

from retinue import AgentLoop, Child, CompletionBus, Session, Tools, ask_parent

from support.harness import Model, answer, begin, call, held, idle_run, one, task, until

COLOUR = {
    "type": "object",
    "properties": {"colour": {"type": "string"}, "coats": {"type": "integer"}},
    "required": ["colour"],
}


class Family:
    """With `background`, the parent has a bus. The first child started is worker-1, and so on."""

    def __init__(self, system, *, background=False, max_outstanding=16, **options):
        self.subagents, self.children = held(system, background=background, **options)
        self.bus = CompletionBus(system, max_outstanding=max_outstanding) if background else None
        self.session = Session()
        self.run = idle_run(system, bus=self.bus, session=self.session)

    def begin(self, *calls):
        return begin(self.subagents, *calls, run=self.run)

    async def one(self, tool_call):
        return await one(self.subagents, tool_call, run=self.run)

    async def start(self, *prompts):
        """The batch, once its children are working. The call for the prompt "a" has the id "start-a"."""
        batch = self.begin(*(task(prompt, id=f"start-{prompt}") for prompt in prompts))
        await self.children.started(*prompts)
        return batch

    async def ask(self, agent_id, message="Which colour?", schema=None):
        """The question's future, once the question is open."""
        outcome = self.subagents.post_question(agent_id, message, schema)
        await until(lambda: self._is_open(agent_id))
        return outcome

    async def _is_open(self, agent_id):
        return agent_id in await self.statuses()

    async def statuses(self):
        return {question.agent_id: question.status for question in await self.subagents.pending_questions()}

    async def with_question(self, *siblings, message="Which colour?", schema=None):
        """Start "a" and its siblings, and have "a" ask. Gives the question's future, with no call parked."""
        batch = await self.start("a", *siblings)
        outcome = await self.ask("worker-1", message, schema)
        await batch
        return outcome

    async def unparked(self, *prompts):
        """Leave these children working in the foreground, with no call parked and no question open."""
        batch = await self.start(*prompts)
        outcome = await self.ask("worker-1", "May I begin?")
        await batch
        await self.one(answer("worker-1", "Yes."))
        await outcome

    async def end(self, prompt, outcome=None):
        """End a child, and wait until the actors know."""
        self.children[prompt].release(outcome)
        agent_id = self.children[prompt].spec.agent_id

        async def is_gone():
            return all(agent.agent_id != agent_id for agent in await self.subagents.live_agents())

        await until(is_gone)

    async def turns(self):
        """Wait for something on the bus, and drain it."""
        await self.bus.wait()
        return await self.bus.drain()

    def records(self, kind):
        return payloads(self.session, kind)


def payloads(session, kind):
    return [record.payload for record in session.records() if record.type == kind]


def is_interim(result):
    return result.content.startswith("STATUS: interim") and not result.is_error


def last_message(request):
    return request.messages[-1].content


def asker(spec):
    """A `spawn` whose child asks its prompt with the `ask_parent` tool, and reports what that gave."""
    model = Model(
        call("ask_parent", question=spec.prompt), lambda request: f"I heard: {last_message(request)}"
    )
    return Child(AgentLoop([model], provider=Tools(ask_parent)).run(spec.prompt))


def automated(messages, kind):
    return [
        message
        for message in messages
        if message.role == "user" and message.origin and message.origin.kind == kind
    ]


async def parked(run):
    """Wait until the run has parked on its bus."""
    async for event in run.events():
        if event.type == "state" and event.state == "waiting":
            return
    raise AssertionError(f"the run ended without parking: {await run.result}")
