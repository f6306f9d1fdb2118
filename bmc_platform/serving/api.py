"""The HTTP front: it checks the key and the request, and hands the work to a model's deployment."""

import asyncio
import hmac
import json
import time
from collections.abc import AsyncIterator, Mapping
from functools import partial
from typing import Any
from urllib.parse import urlsplit

from ray.exceptions import RayActorError, RayError
from ray.serve.exceptions import BackPressureError, RayServeException
from ray.serve.handle import DeploymentHandle
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

from bmc_platform.serving.listener import is_loopback
from bmc_platform.serving.protocol import MOST_BODY_BYTES, MOST_WAITING, ApiError, ChatBody, CompletionBody

# A request whose worker dies goes to another, or waits for its successor.
ATTEMPTS = 4


def build_api(handles: Mapping[str, DeploymentHandle], api_key: str | None) -> Starlette:
    started = int(time.time())

    def admit(request: Request) -> None:
        if api_key:
            scheme, _, given = request.headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not hmac.compare_digest(given.encode(), api_key.encode()):
                raise ApiError(401, "Send the server's API key as a bearer token.", "invalid_api_key")
        elif not _is_local(request):
            raise ApiError(403, "Without an API key this server answers only to localhost. Give it a key.")

    def card(name: str) -> dict[str, Any]:
        if name not in handles:
            message = f"The model '{name[:200]}' does not exist here. These do: {', '.join(handles)}."
            raise ApiError(404, message, "model_not_found", "model")
        return {"id": name, "object": "model", "created": started, "owned_by": "bmc"}

    async def models(request: Request) -> Response:
        admit(request)
        if name := request.path_params.get("name"):
            return JSONResponse(card(name))
        return JSONResponse({"object": "list", "data": [card(name) for name in handles]})

    async def complete(kind: type[ChatBody | CompletionBody], request: Request) -> Response:
        admit(request)
        body = kind.parse(await _read(request))
        answer = asyncio.ensure_future(_ask(handles[card(body.model)["id"]], body))
        left = asyncio.ensure_future(request.receive())  # after the body, only a disconnection comes
        try:
            await asyncio.wait([answer, left], return_when=asyncio.FIRST_COMPLETED)
            return answer.result() if answer.done() else Response(status_code=499)
        except asyncio.CancelledError:
            raise ApiError(503, "The server is stopping.") from None
        finally:
            answer.cancel()
            left.cancel()

    routes = [
        Route("/health", lambda _: Response()),
        Route("/v1/models", models),
        Route("/v1/models/{name:path}", models),
        Route("/v1/chat/completions", partial(complete, ChatBody), methods=["POST"]),
        Route("/v1/completions", partial(complete, CompletionBody), methods=["POST"]),
    ]
    faults = (ApiError, HTTPException, ClientDisconnect, RayError, RayServeException, Exception)
    return Starlette(routes=routes, exception_handlers=dict.fromkeys(faults, _error_response))


def _is_local(request: Request) -> bool:
    """Any web page can post to loopback, and can read from it by pointing its own name there."""
    host = "//" + request.headers.get("host", "localhost")
    try:
        return all(is_loopback(urlsplit(url).hostname) for url in (host, request.headers.get("origin", host)))
    except ValueError:
        return False


async def _read(request: Request) -> bytearray:
    too_large = ApiError(413, f"A request's body may have {MOST_BODY_BYTES} bytes.", "request_too_large")
    if int(request.headers.get("content-length", 0)) > MOST_BODY_BYTES:
        raise too_large
    raw = bytearray()
    async for part in request.stream():
        raw += part
        if len(raw) > MOST_BODY_BYTES:
            raise too_large
    return raw


async def _ask(handle: DeploymentHandle, body: ChatBody | CompletionBody) -> Response:
    for _ in range(ATTEMPTS):
        call = (handle.options(stream=True).answer_in_chunks if body.stream else handle.answer).remote(body)
        try:
            # A stream's status waits for its first item, which is the refusal if there is one.
            first = await (anext(call) if body.stream else call)
        except RayActorError:
            continue
        except asyncio.CancelledError:
            call.cancel()
            raise
        if isinstance(first, ApiError):
            raise first
        if body.stream:
            return StreamingResponse(_events(first, call), media_type="text/event-stream")
        return JSONResponse(first)
    raise ApiError(503, f"The model's worker died on this request {ATTEMPTS} times.")


async def _events(first: list[Any], rest: Any) -> AsyncIterator[str]:
    def lines(chunks: list[Any]) -> str:
        return "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks)

    try:
        yield lines(first)
        async for item in rest:
            if isinstance(item, ApiError):
                raise item
            yield lines(item)
    except (ApiError, RayError, RayServeException) as error:
        yield lines([_as_api_error(error).body()])
    finally:
        rest.cancel()
    yield "data: [DONE]\n\n"


def _as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, HTTPException):
        paths = "GET /v1/models, POST /v1/chat/completions and POST /v1/completions"
        return ApiError(error.status_code, f"{error.detail}. This server has {paths}.")
    if isinstance(error, BackPressureError):
        return ApiError(429, f"{MOST_WAITING} requests are waiting. Try again later.", "rate_limit_exceeded")
    if isinstance(error, RayActorError | RayServeException):
        return ApiError(503, "The model's worker is not available. Try again.")
    return ApiError(500, f"The server failed with {type(getattr(error, 'cause', error)).__name__}.")


async def _error_response(_: Request, error: Exception) -> Response:
    refusal = _as_api_error(error)
    return JSONResponse(refusal.body(), refusal.status)
