"""deepagents: LangGraph's SQLite checkpointer, written before each next step."""

import streamed  # isort: skip

import uuid
from contextlib import asynccontextmanager

from deepagents import create_deep_agent
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from openai import DefaultAioHttpClient


@asynccontextmanager
async def contestant(url, folder):
    async def converse(prompt):
        config = {"configurable": {"thread_id": uuid.uuid4().hex}}
        state = await parent.ainvoke({"messages": [("user", prompt)]}, config, durability="sync")
        return state["messages"][-1].text

    async with (
        AsyncSqliteSaver.from_conn_string(f"{folder}/state.db") as saver,
        DefaultAioHttpClient(trust_env=False) as http,
    ):
        model = ChatOpenAI(
            model="model", base_url=url, api_key=streamed.KEY, streaming=True, http_async_client=http
        )
        worker = {
            "name": "worker",
            "description": streamed.DESCRIPTION,
            "system_prompt": streamed.INSTRUCTIONS,
            "model": model,
            "tools": [streamed.look_up],
        }
        parent = create_deep_agent(model=model, subagents=[worker], checkpointer=saver)
        yield converse


if __name__ == "__main__":
    streamed.main(contestant, "task", "description", subagent_type="worker")
