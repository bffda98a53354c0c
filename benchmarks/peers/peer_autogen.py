"""autogen: `AgentTool`.

An autogen agent keeps its history, and AgentTool's documentation rules out parallel
calls. To give each child a history of its own, as the other peers do, the one tool
here hands every call to a new agent. (One AgentTool per delegation also works, but its
cost is quadratic, which would say little about delegation.)
"""

import workload  # isort: skip

import json

from autogen_agentchat.agents import AssistantAgent
from autogen_agentchat.tools import AgentTool
from autogen_core import FunctionCall
from autogen_core.models import (
    ChatCompletionClient,
    CreateResult,
    FunctionExecutionResultMessage,
    RequestUsage,
    UserMessage,
)

USAGE = RequestUsage(prompt_tokens=workload.TOKENS, completion_tokens=workload.TOKENS)


class Scripted(ChatCompletionClient):
    model_info = capabilities = {  # noqa: RUF012
        "family": "unknown",
        "function_calling": True,
        "json_output": False,
        "structured_output": False,
        "vision": False,
    }

    def __init__(self, script):
        self.script = script

    async def create(self, messages, **kwargs):
        prompt = [m.content for m in messages if isinstance(m, UserMessage)][-1]
        results = [
            r.content for m in messages if isinstance(m, FunctionExecutionResultMessage) for r in m.content
        ]
        reply = await self.script(prompt, results)
        if isinstance(reply, str):
            return CreateResult(finish_reason="stop", content=reply, usage=USAGE, cached=False)
        calls = [FunctionCall(c.id, json.dumps(c.arguments("task")), c.name) for c in reply]
        return CreateResult(finish_reason="function_calls", content=calls, usage=USAGE, cached=False)

    def _unused(self, *args, **kwargs):
        raise NotImplementedError

    create_stream = close = actual_usage = total_usage = count_tokens = remaining_tokens = _unused


def build(parent, child, child_tools=()):
    model = Scripted(child)

    def worker():
        return AssistantAgent(
            "task",
            model,
            description="Does one job.",
            system_message="Do the job.",
            tools=list(child_tools),
            max_tool_iterations=10,
        )

    class FreshAgentTool(AgentTool):
        def run_stream(self, args, cancellation_token):
            return worker().run_stream(task=args.task, cancellation_token=cancellation_token)

    tool = FreshAgentTool(worker(), return_value_as_last_message=True)
    agent = AssistantAgent("parent", Scripted(parent), tools=[tool], max_tool_iterations=10)

    async def run(**options):
        return (await agent.run(task="go", **options)).messages[-1].content

    return run


if __name__ == "__main__":
    workload.main("autogen", "autogen-agentchat", build)
