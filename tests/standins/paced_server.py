"""A stand-in server that streams at an exact pace, however many ask. Usage: paced_server.py TOK_S_PER_STREAM

It prints its port. `/book` is text for a client that wants a corpus.
"""

import asyncio
import json
import random
import sys

from aiohttp import web

GAP_S = 1 / float(sys.argv[1])


def event(choices, **more):
    chunk = {
        "id": "chatcmpl-0123456789abcdef",
        "object": "chat.completion.chunk",
        "created": 1,
        "model": "paced",
    }
    return b"data: " + json.dumps(chunk | {"choices": choices, **more}).encode() + b"\n\n"


WORDS = "Each token that a model writes reads all of its weights from memory, so bandwidth sets the pace."
TOKENS = [
    event([{"index": 0, "delta": {"content": f" {word}"}, "finish_reason": None}]) for word in WORDS.split()
]


async def complete(request):
    body, clock = await request.json(), asyncio.get_running_loop().time
    count, prompt = body["max_tokens"], sum(len(message["content"].split()) for message in body["messages"])
    usage = {"prompt_tokens": prompt, "completion_tokens": count}
    if not body.get("stream"):
        return web.json_response({"choices": [{"message": {"content": "word"}}], "usage": usage})
    reply = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await reply.prepare(request)
    started = clock()
    for position in range(1, count + 1):
        await asyncio.sleep(started + position * GAP_S - clock())
        await reply.write(random.choice(TOKENS))
    ending = event([{"index": 0, "delta": {}, "finish_reason": "length"}]) + event([], usage=usage)
    await reply.write(ending + b"data: [DONE]\n\n")
    return reply


async def models(request):
    return web.json_response({"data": [{"id": "paced", "owned_by": "tests"}]})


async def book(request):
    return web.Response(text="the quick brown fox jumps over the lazy dog " * 500)


async def main():
    app = web.Application()
    app.add_routes(
        [web.post("/v1/chat/completions", complete), web.get("/v1/models", models), web.get("/book", book)]
    )
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0, backlog=1024).start()
    print(runner.addresses[0][1], flush=True)
    await asyncio.Event().wait()


asyncio.run(main())
