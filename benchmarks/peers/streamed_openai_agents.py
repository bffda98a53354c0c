"""openai-agents: a `SQLiteSession` for each agent. `as_tool` would give all children the same one."""

import streamed  # isort: skip

import uuid
from contextlib import asynccontextmanager, closing

from agents import Agent, OpenAIChatCompletionsModel, RunConfig, Runner, SQLiteSession, function_tool


@asynccontextmanager
async def contestant(url, folder):
    async def run(agent, prompt):
        with closing(SQLiteSession(uuid.uuid4().hex, f"{folder}/state.db")) as session:
            config = RunConfig(tracing_disabled=True)
            result = Runner.run_streamed(agent, prompt, session=session, run_config=config)
            async for _ in result.stream_events():
                pass
        return result.final_output

    @function_tool
    async def task(prompt: str) -> str:
        """Does one job."""
        return await run(worker, prompt)

    async with streamed.sdk_client(url) as client:
        model, tools = OpenAIChatCompletionsModel("model", client), [function_tool(streamed.look_up)]
        worker = Agent(name="worker", instructions=streamed.INSTRUCTIONS, model=model, tools=tools)
        parent = Agent(name="parent", model=model, tools=[task])
        yield lambda prompt: run(parent, prompt)


if __name__ == "__main__":
    streamed.main(contestant, "task", "prompt")
