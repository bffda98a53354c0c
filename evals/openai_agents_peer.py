"""The same jobs on OpenAI Agents: a child as a tool, with the small toolset's instructions and descriptions.

It cannot express a child's question, a background child or a follow-up to the same child.
"""

import argparse
import json
from pathlib import Path

import agents
from jobs import Job, Seen
from openai import AsyncOpenAI
from pydantic import BaseModel

from retinue import Workspace
from retinue.hosting.small import wording
from retinue.protocol import ToolCall


class Brief(BaseModel):
    prompt: str


class Tally(agents.RunHooks):
    def __init__(self) -> None:
        self.children = self.tokens = 0

    async def on_agent_start(self, context, agent) -> None:
        self.children += agent.name == "child"

    async def on_llm_end(self, context, agent, response) -> None:
        self.tokens += response.usage.total_tokens


def file_tools(root: Path) -> list[agents.Tool]:
    """Retinue's own file tools, with a leading slash forgiven."""
    workspace = Workspace(root)

    async def run(tool: str, **arguments: str) -> str:
        if "path" in arguments:
            arguments["path"] = arguments["path"].lstrip("/") or "."
            tool = "list_files" if tool == "read_file" and (root / arguments["path"]).is_dir() else tool
        (result,) = await workspace.execute_tool_calls([ToolCall("call", tool, json.dumps(arguments))])
        return result.content

    async def read_file(path: str) -> str:
        return await run("read_file", path=path)

    async def grep(pattern: str) -> str:
        return await run("grep", pattern=pattern)

    async def write_file(path: str, content: str) -> str:
        return await run("write_file", path=path, content=content)

    async def edit_file(path: str, old_string: str, new_string: str) -> str:
        return await run("edit_file", path=path, old_string=old_string, new_string=new_string)

    return [
        agents.function_tool(function, description_override=wording.TOOLS[function.__name__][0])
        for function in (read_file, grep, write_file, edit_file)
    ]


async def through_openai_agents(job: Job, root: Path, arguments: argparse.Namespace) -> Seen:
    agents.set_tracing_disabled(True)
    tally = Tally()
    async with AsyncOpenAI(base_url=arguments.peer, api_key="none") as client:
        model = agents.OpenAIChatCompletionsModel(arguments.model.partition(":")[2], client)
        shared = {"model": model, "model_settings": agents.ModelSettings(include_usage=True)}
        child = agents.Agent("child", instructions=wording.CHILD, tools=file_tools(root), **shared)
        delegate = child.as_tool(
            "agent",
            wording.TOOLS["agent"][0],
            parameters=Brief,
            input_builder=lambda given: wording.job(given["params"]["prompt"]),
            hooks=tally,
            on_stream=lambda event: None,  # so that the child streams, as Retinue's do
        )
        parent = agents.Agent("parent", instructions=wording.PARENT, tools=[delegate], **shared)
        result = agents.Runner.run_streamed(parent, job.prompts[0], hooks=tally)
        try:
            async for _ in result.stream_events():
                pass
        except agents.AgentsException as error:
            return Seen([], tokens=tally.tokens, failure=f"failed: {type(error).__name__}")
    return Seen([str(result.final_output)], tally.children, tokens=tally.tokens)
