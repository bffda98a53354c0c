"""Rules that stand in for a model. They know nothing that the conversation does not hold."""

import asyncio
import json
import re

from retinue.protocol import Reply, Spent, ToolCall
from retinue.testing import Scripted

SPENT = Spent(input_tokens=700, output_tokens=50)


def call(tool, /, **arguments):
    return ToolCall("", tool, json.dumps(arguments))


def desk(messages):
    """Gives each order number in the newest message to a clerk, and passes on what the clerks say."""
    last = messages[-1]
    if last.role == "user" and (orders := re.findall(r"\b\d+\b", last.content)) and last.origin is None:
        label = last.content[:60]
        return [call("agent", subagent_type="clerk", description=label, prompt=f"Order {n}") for n in orders]
    asked = max(place for place, message in enumerate(messages) if message.role == "assistant" or place == 0)
    news = "\n".join(message.content for message in messages[asked + 1 :] if message.origin)
    return " ".join(re.findall(r"Order \d+ is [\w -]+\.|clerk-\d+ was cancelled\.", news)) or "Which order?"


def clerk(messages):
    number, results = messages[1].content.split()[-1], [each for each in messages if each.role == "tool"]
    if len(results) < 2:
        return [call("refund" if results else "find_order", number=number)]
    return f"Order {number} is not refunded." if results[-1].is_error else results[-1].content


def stand_in(seconds=0.1):
    """Each request takes that long."""

    async def reply(request):
        await asyncio.sleep(seconds)
        is_clerk = any(tool.name == "find_order" for tool in request.tools)
        said = (clerk if is_clerk else desk)(request.messages)
        return Reply(said, spent=SPENT) if isinstance(said, str) else Reply("", tuple(said), spent=SPENT)

    return Scripted(reply, name="stand-in")
