"""The client for OpenAI-compatible endpoints. A call returns a whole answer or raises."""

import asyncio
import re
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from email.utils import parsedate_to_datetime
from typing import TYPE_CHECKING, Any, Self, TypeVar
from urllib.parse import urlsplit

import tenacity

from evals.errors import EndpointError, PromptTooLong, RequestFailed, RequestRefused

# The library takes a second to import, and scoring saved responses has no use for it.
if TYPE_CHECKING:
    import openai

Result = TypeVar("Result")

CONTACT_SECONDS = 8.0
LONGEST_PAUSE_SECONDS = 300.0
# Being told to slow down is no sign of a fault, so it uses up only a part of an attempt.
THROTTLED_TRIES_PER_ATTEMPT = 5
TOO_LONG = re.compile(r"context[ _](length|size|window)|too long|max(imum)?[ _]model[ _]len", re.I)
NO_MODEL = re.compile(
    r"model_not_found|(invalid|unknown|no such) model|model .{0,99}(not exist|not found)", re.I
)


@dataclass(frozen=True)
class Endpoint:
    url: str
    model: str
    api_key: str | None = field(default=None, repr=False)
    concurrency: int = 64
    requests_per_minute: float | None = None
    timeout: float = 600.0  # seconds for one attempt, from sending to the last byte
    attempts: int = 7
    backoff: float = 0.5  # seconds before the second attempt; it doubles from there
    context: int | None = None  # the model's context in tokens, where it is known; only recorded


@dataclass(frozen=True)
class Reply:
    text: str
    cut_off: bool  # it ended at the token limit
    prompt_tokens: int | None  # None where the server reports no usage
    completion_tokens: int | None
    top_logprobs: dict[str, float]  # the likeliest first tokens, where they were asked for


class _Passing(Exception):
    """A fault that another attempt may not meet."""


class Client:
    """`async with Client(endpoint) as client`, within one event loop.

    Calls raise EndpointError when nothing can succeed, and RequestFailed when only that request is lost.
    """

    def __init__(self, endpoint: Endpoint) -> None:
        import openai

        self.endpoint = endpoint
        self.retries = 0
        self._key = (endpoint.api_key or "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise EndpointError("The API key holds characters that no key has. Set its variable again.")
        on_loopback = urlsplit(endpoint.url).hostname in ("localhost", "127.0.0.1", "::1")
        self._api = openai.AsyncOpenAI(
            base_url=endpoint.url,
            api_key=self._key or "none",  # without one, the library would send OPENAI_API_KEY unasked
            max_retries=0,
            timeout=openai.Timeout(None, connect=CONTACT_SECONDS),
            http_client=openai.DefaultAsyncHttpxClient(trust_env=not on_loopback),  # no proxy for loopback
        )
        self._slots = asyncio.Semaphore(endpoint.concurrency)
        self._next_start = 0.0
        self._length_parameter = "max_tokens"

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._api.close()

    async def chat(self, messages: Sequence[Mapping[str, Any]], **parameters: Any) -> Reply:
        """One chat completion. `parameters` go into the request's body as they are."""
        return await self.post("/chat/completions", {"messages": list(messages), **parameters}, _read_chat)

    async def probe(self, **parameters: Any) -> Reply:
        """Find a wrong URL, key, model or parameter with one tiny request, before any real work."""
        names = await self.models()
        try:
            return await self.chat(
                [{"role": "user", "content": "Say OK."}], **{"max_tokens": 16} | parameters
            )
        except (EndpointError, RequestFailed) as error:
            unlisted = names and self.endpoint.model not in names
            hint = f" The server lists: {', '.join(names[:10])}." if unlisted else ""
            raise EndpointError(f"{error}{self._scrub(hint)}") from None

    async def models(self) -> list[str]:
        """The names that the server lists, if it lists any. Raises within seconds if nothing answers."""
        import openai

        for _ in range(3):
            try:
                listing: Any = await self._api.get(
                    "/models", cast_to=object, options={"timeout": CONTACT_SECONDS}
                )
                return [str(model["id"]) for model in listing["data"]]
            except openai.APITimeoutError:
                break
            except openai.APIConnectionError:
                await asyncio.sleep(self.endpoint.backoff)
            except (openai.APIStatusError, ValueError, LookupError, TypeError):
                return []  # something is there, and a key may be allowed to chat but not to list
        raise EndpointError(
            f"Nothing answers at {self.endpoint.url}. Check the URL and that the server is up."
        )

    async def post(self, path: str, body: Mapping[str, Any], read: Callable[[Any], Result]) -> Result:
        """Send `body` until `read` accepts the JSON that comes back."""
        endpoint = self.endpoint
        spent = 0.0

        def exhausted(state: tenacity.RetryCallState) -> bool:
            nonlocal spent
            fault = state.outcome.exception() if state.outcome else None
            throttled = fault is not None and getattr(fault.__cause__, "status_code", None) == 429
            spent += 1 / THROTTLED_TRIES_PER_ATTEMPT if throttled else 1
            return spent >= endpoint.attempts

        def count(_: tenacity.RetryCallState) -> None:
            self.retries += 1

        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception_type(_Passing),
            wait=tenacity.wait_exponential(endpoint.backoff, max=30)
            + tenacity.wait_random(0, endpoint.backoff),
            stop=exhausted,
            before_sleep=count,
            reraise=True,
        )
        async with self._slots:
            try:
                return await retrying(self._attempt, path, body, read)
            except _Passing as fault:
                failure = RequestFailed(f"{endpoint.url} failed on every attempt; the last: {fault}.")
        raise failure  # outside the handler, to lose the library's own error, which may quote the key

    async def _attempt(self, path: str, body: Mapping[str, Any], read: Callable[[Any], Result]) -> Result:
        import openai

        await self._wait_for_turn()
        sent = {self._length_parameter if key == "max_tokens" else key: value for key, value in body.items()}
        try:
            async with asyncio.timeout(self.endpoint.timeout):
                answer = await self._api.post(
                    path, cast_to=object, body={"model": self.endpoint.model, **sent}
                )
            return read(answer)
        except TimeoutError:
            raise _Passing(f"no answer in {self.endpoint.timeout:g} s") from None
        except openai.APIConnectionError:
            raise _Passing("the connection failed") from None
        except (ValueError, LookupError, TypeError, AttributeError):
            raise _Passing("the reply was not a whole completion") from None
        except openai.APIStatusError as error:
            verdict = self._classify(error, sent)
            if isinstance(verdict, _Passing):
                raise verdict from error
        raise verdict

    def _classify(self, error: "openai.APIStatusError", sent: Mapping[str, Any]) -> Exception:
        status, url, model = error.status_code, self.endpoint.url, self.endpoint.model
        detail = error.body.get("message", error.body) if isinstance(error.body, dict) else error.body
        said = f"HTTP {status}: {' '.join(self._scrub(str(detail)).split())[:300].rstrip('.')}"
        evidence = f"{error.code} {said}"
        if status in (401, 403):
            cure = "Check the API key" if self._key else "No API key was sent: set its environment variable"
            return EndpointError(f"{url} denies access ({said}). {cure}.")
        if status == 402 or error.code == "insufficient_quota":
            return EndpointError(
                f"{url} has no credit left for this key ({said}). Add credit, then run again."
            )
        if status in (408, 409, 425, 429) or (status >= 500 and status != 501):
            pause = min(_retry_after(error.response.headers), LONGEST_PAUSE_SECONDS)
            self._next_start = max(self._next_start, time.monotonic() + pause)
            return _Passing(said)
        if status in (404, 405, 501) or NO_MODEL.search(evidence):
            return EndpointError(
                f"{url} does not serve '{model}' ({said}). Check the name and the URL (most end in /v1)."
            )
        if "max_tokens" in sent and re.search(r"[Uu]se .?max_completion_tokens", said):
            self._length_parameter = "max_completion_tokens"  # OpenAI's newer models know only this name
            return _Passing(said)
        refusal = PromptTooLong if status == 413 or TOO_LONG.search(evidence) else RequestRefused
        return refusal(f"{url} refused the request ({said}).")

    async def _wait_for_turn(self) -> None:
        """Keep to the rate limit, and to a pause that the server asked of any request."""
        while (delay := self._next_start - time.monotonic()) > 0:
            await asyncio.sleep(delay)
        if self.endpoint.requests_per_minute:
            self._next_start = time.monotonic() + 60 / self.endpoint.requests_per_minute

    def _scrub(self, text: str) -> str:
        return text.replace(self._key, "[key]") if self._key else text


def _retry_after(headers: Mapping[str, str]) -> float:
    """The seconds that the server asks us to wait, given as a number or as a date."""
    with suppress(KeyError, ValueError):
        return float(headers["retry-after"])
    with suppress(KeyError, ValueError):
        return parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time()
    return 0.0


def _read_chat(answer: Any) -> Reply:
    choice = answer["choices"][0]
    message, finish = choice["message"], choice.get("finish_reason")
    if finish == "content_filter":
        raise RequestRefused("The server's content filter withheld the answer.")
    text = message.get("content")
    if text is None:  # a model that declines, or that spent every token on hidden reasoning
        text = message.get("refusal") or ("" if finish == "length" else None)
    if not isinstance(text, str) or finish in ("error", "abort"):
        raise ValueError("no text")
    usage = answer.get("usage") or {}
    first = ((choice.get("logprobs") or {}).get("content") or [{}])[0]
    likeliest = sorted((float(top["logprob"]), top["token"]) for top in first.get("top_logprobs") or [])
    return Reply(
        text=text.encode(errors="replace").decode(),  # JSON can spell half a surrogate pair; UTF-8 cannot
        cut_off=finish == "length",
        prompt_tokens=usage.get("prompt_tokens"),
        completion_tokens=usage.get("completion_tokens"),
        top_logprobs={token: logprob for logprob, token in likeliest},
    )
