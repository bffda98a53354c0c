"""deepagents: LangGraph's checkpointer on SQLite or PostgreSQL, written before each next step."""

import workload  # isort: skip

import uuid
from contextlib import asynccontextmanager

from deepagents import create_deep_agent
from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from peer_deepagents import Scripted, worker_with


@asynccontextmanager
async def contestant(parent, child, place):
    async def run():
        config = {"configurable": {"thread_id": uuid.uuid4().hex}}
        state = await agent.ainvoke({"messages": [("user", "go")]}, config, durability="sync")
        return state["messages"][-1].text

    async with (
        AsyncPostgresSaver.from_conn_string(place)
        if workload.is_postgres(place)
        else AsyncSqliteSaver.from_conn_string(f"{place}/state.db")
    ) as saver:
        await saver.setup()
        agent = create_deep_agent(Scripted(script=parent), subagents=[worker_with(child)], checkpointer=saver)
        yield run


if __name__ == "__main__":
    workload.main_durable(contestant)
