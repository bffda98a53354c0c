"""The floor: the same requests through the SDK's public raw stream, with no framework and no store."""

import streamed  # isort: skip

import asyncio
import json
from contextlib import asynccontextmanager

import msgspec


async def ask(client, messages):
    create = client.chat.completions.with_streaming_response.create
    async with create(model="model", messages=messages, stream=True) as response:
        body = b"".join([piece async for piece in response.iter_bytes()])
    events = [msgspec.json.decode(line[6:]) for line in body.split(b"\n\n") if line.startswith(b"data: {")]
    deltas = [choice["delta"] for event in events for choice in event["choices"]]
    calls = [call for delta in deltas for call in delta.get("tool_calls", ())]
    return "".join(delta.get("content", "") for delta in deltas), calls


@asynccontextmanager
async def contestant(url, folder):
    async def result_of(call):
        arguments = json.loads(call["function"]["arguments"])
        content = await (converse if call["function"]["name"] == "agent" else streamed.look_up)(**arguments)
        return {"role": "tool", "tool_call_id": call["id"], "content": content}

    async def converse(prompt):
        messages = [{"role": "user", "content": prompt}]
        while True:
            text, calls = await ask(client, messages)
            if not calls:
                return text
            messages.append({"role": "assistant", "content": text, "tool_calls": calls})
            messages += await asyncio.gather(*map(result_of, calls))

    async with streamed.sdk_client(url) as client:
        yield converse


if __name__ == "__main__":
    streamed.main(contestant, "agent", "prompt")
