"""An OpenAI-compatible endpoint on loopback that edits by rule, and injects the faults a test asks for."""

import asyncio
import re
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass, field

from aiohttp import web

MODEL = "editor"
SECTION = re.compile(r"^<([a-z]+)(-\d+)?>\n(.*?)\n</\1(?(2)\2)>$", re.DOTALL | re.MULTILINE)


def sections(text):
    """The parts of a built-in request: prompt, reference and draft, or prompt, better and worse."""
    return {tag: body for tag, _, body in SECTION.findall(text)}


def last_word_from_reference(parts):
    """Right for `tiny.sample_pairs`, whose responses end on their totals."""
    return f"{parts['draft'].rpartition(' ')[0]} {parts['reference'].split()[-1]}"


def completion(text, finish="stop", prompt_tokens=100, completion_tokens=10):
    choice = {"index": 0, "message": {"role": "assistant", "content": text}, "finish_reason": finish}
    usage = {"prompt_tokens": prompt_tokens, "completion_tokens": completion_tokens}
    return web.json_response({"choices": [choice], "usage": usage})


def error(status, message, **headers):
    return web.json_response({"error": {"message": message}}, status=status, headers=headers)


@dataclass
class Call:
    request: web.Request
    body: dict
    text: str
    parts: dict
    started: float = field(default_factory=time.monotonic)


@dataclass
class Server:
    url: str = ""
    calls: list = field(default_factory=list)  # without the opening probe


async def by_rule(call):
    return last_word_from_reference(call.parts)


@contextmanager
def serving(answer=by_rule, *, key=None, check=None, keep_calls=True):
    """`await answer(call)` gives a text or a whole response. `check(body)` may refuse any request first."""
    server = Server()

    async def chat(request):
        body = await request.json()
        if key and request.headers.get("Authorization") != f"Bearer {key}":
            return error(401, f"Incorrect API key: {request.headers.get('Authorization')}")
        if body["model"] != MODEL:
            return error(404, f"The model {body['model']} does not exist")
        if check and (refusal := check(body)) is not None:
            return refusal
        text = body["messages"][-1]["content"]
        if text == "Say OK.":
            return completion("OK")
        call = Call(request, body, text, sections(text))
        if keep_calls:
            server.calls.append(call)
        reply = await answer(call)
        return completion(reply) if isinstance(reply, str) else reply

    async def start():
        application = web.Application(client_max_size=2**26)
        application.router.add_post("/v1/chat/completions", chat)
        runner = web.AppRunner(application, access_log=None, handler_cancellation=True, shutdown_timeout=0.1)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0, backlog=2048).start()
        return runner

    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    runner = asyncio.run_coroutine_threadsafe(start(), loop).result()
    server.url = f"http://127.0.0.1:{runner.addresses[0][1]}/v1"
    try:
        yield server
    finally:
        asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()
