"""openai-agents: `Agent.as_tool`."""

import workload  # isort: skip

import json

from agents import Agent, Model, ModelResponse, RunConfig, Runner, Usage, function_tool
from openai.types.responses import (
    ResponseFunctionToolCall,
    ResponseOutputMessage,
    ResponseOutputText,
)


class Scripted(Model):
    def __init__(self, script):
        self.script = script

    async def get_response(self, system_instructions, input, *args, **kwargs):
        prompt = [i["content"] for i in input if i.get("role") == "user"][-1]
        results = [i["output"] for i in input if i.get("type") == "function_call_output"]
        reply = await self.script(prompt, results)
        if isinstance(reply, str):
            text = ResponseOutputText(type="output_text", text=reply, annotations=[])
            output = [
                ResponseOutputMessage(
                    id="message", type="message", role="assistant", status="completed", content=[text]
                )
            ]
        else:
            output = [
                ResponseFunctionToolCall(
                    type="function_call",
                    call_id=c.id,
                    name=c.name,
                    arguments=json.dumps(c.arguments("input")),
                )
                for c in reply
            ]
        tokens = workload.TOKENS
        usage = Usage(requests=1, input_tokens=tokens, output_tokens=tokens, total_tokens=2 * tokens)
        return ModelResponse(output=output, usage=usage, response_id=None)

    def stream_response(self, *args, **kwargs):
        raise NotImplementedError("no streaming")


def build(parent, child, child_tools=()):
    tools = [function_tool(f) for f in child_tools]
    worker = Agent(name="worker", instructions="Do the job.", model=Scripted(child), tools=tools)
    agent = Agent(name="parent", model=Scripted(parent), tools=[worker.as_tool("task", "Does one job.")])

    async def run():
        result = await Runner.run(agent, "go", run_config=RunConfig(tracing_disabled=True))
        return result.final_output

    return run


if __name__ == "__main__":
    workload.main("openai-agents", "openai-agents", build)
