"""The model of the whole-path benchmark: chat completions, streamed on loopback. It prints its URL.

    python server.py [SECONDS_BETWEEN_TOKENS]

Every reply is 100 tokens, each in an event and an HTTP chunk of its own. With no pause, a reply is written
at once. The parent's prompt is JSON that says how to delegate. Each child looks three pages up, and answers.
"""

import asyncio
import json
import re
import sys

from aiohttp import web

TOKENS = 100
LOOKUPS = 3
USAGE = {"prompt_tokens": 500, "completion_tokens": TOKENS, "total_tokens": 500 + TOKENS}


def chunk(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


def event(**fields):
    same = {"id": "chatcmpl-1", "object": "chat.completion.chunk", "created": 1, "model": "model"}
    return chunk(b"data: %b\n\n" % json.dumps(same | fields).encode())


def delta(finish=None, **fields):
    return event(choices=[{"index": 0, "delta": fields, "finish_reason": finish}])


def text_of(message):
    content = message["content"]
    return content if isinstance(content, str) else "".join(part["text"] for part in content)


def decide(messages):
    """The reply's first word, and its calls."""
    prompt = next(text_of(each) for each in messages if each["role"] == "user")
    results = [text_of(each) for each in messages if each["role"] == "tool"]
    if job := re.search(r"job-(\d+)", prompt):
        if [result.split()[0] for result in results] != [f"page-{page}" for page in range(len(results))]:
            return "wrong-pages", []
        if len(results) == LOOKUPS:
            return f"answer-{job[1]}", []
        return "looking", [(f"call-{job[1]}-{len(results)}", "look_up", {"page": len(results)})]
    order = json.loads(prompt)
    jobs = range(order["n"])
    if not results:
        calls = [(f"call-{i}", order["tool"], {order["key"]: f"job-{i}", **order["fixed"]}) for i in jobs]
        return "delegating", calls
    answers = sorted(int(i) for result in results for i in re.findall(r"answer-(\d+)", result))
    return "done" if answers == list(jobs) else "answers-missing", []


WORD = delta(content=" word")
END = event(choices=[], usage=USAGE) + chunk(b"data: [DONE]\n\n")


def reply(messages):
    word, calls = decide(messages)
    ending = b"".join(
        delta(tool_calls=[{"index": index, "id": id, "type": "function", "function": function}])
        for index, (id, name, arguments) in enumerate(calls)
        for function in [{"name": name, "arguments": json.dumps(arguments)}]
    )
    ending += delta("tool_calls" if calls else "stop") + END
    return [delta(role="assistant", content=word), *[WORD] * (TOKENS - 1), ending]


async def serve(pause):
    async def complete(request):
        body = await request.json()
        assert body["stream"]
        pieces = reply(body["messages"])
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        for piece in pieces if pause else [b"".join(pieces)]:
            request.transport.write(piece)  # it is in chunks already
            if pause:
                await asyncio.sleep(pause)
        return response

    app = web.Application(client_max_size=2**26)
    app.router.add_post("/v1/chat/completions", complete)
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0, backlog=1024).start()
    print(f"http://127.0.0.1:{runner.addresses[0][1]}/v1", flush=True)
    await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    asyncio.run(serve(float(sys.argv[1]) if sys.argv[1:] else 0))
