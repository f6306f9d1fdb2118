import asyncio
import itertools
import socket
import threading
import time
import traceback

import pytest

from evals.client import Client, Endpoint
from evals.errors import EndpointError, PromptTooLong, RequestFailed, RequestRefused
from tests.evaluation.support import DROP, Raw, chat, endpoint, error

KEY = "sk-not-a-real-key"
HELLO = [{"role": "user", "content": "Hello"}]


def use(url, action=lambda client: client.chat(HELLO, max_tokens=5), **options):
    async def run():
        async with Client(Endpoint(url, "model", **{"api_key": KEY, "backoff": 0.001} | options)) as client:
            return await action(client)

    return asyncio.run(run())


def many(count):
    return lambda client: asyncio.gather(*(client.chat(HELLO) for _ in range(count)))


FAULTS = [
    error(500),
    error(429),
    DROP,
    Raw(200, b'{"choices": [{"mess'),
    {"choices": []},
    chat(None),
    chat("Hal", "abort"),
]


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_retried_and_never_becomes_an_answer(fault):
    answers = iter([fault, fault, "Hi"])
    with endpoint(lambda body: next(answers)) as server:
        assert use(server.url).text == "Hi"
    with endpoint(lambda body: fault) as server, pytest.raises(RequestFailed):
        use(server.url, attempts=1)


def test_a_server_that_hangs_is_given_up_on():
    released = threading.Event()
    with endpoint(lambda body: released.wait() and "Late") as server:
        with pytest.raises(RequestFailed, match="no answer in"):
            use(server.url, timeout=0.1, attempts=2)
        released.set()


def test_retry_after_is_honoured():
    times = []

    def script(body):
        times.append(time.monotonic())
        return error(429, retry_after="0.3") if len(times) == 1 else "Hi"

    with endpoint(script) as server:
        use(server.url)
    assert times[1] - times[0] >= 0.3


def test_the_rate_limit_spaces_requests():
    with endpoint(lambda body: "Hi") as server:
        started = time.monotonic()
        use(server.url, many(5), requests_per_minute=1200)
    assert time.monotonic() - started >= 4 * 0.05


def test_exactly_the_allowed_requests_are_in_flight():
    together, counts, inside = threading.Barrier(4), [], []

    def script(body):
        inside.append(None)
        counts.append(len(inside))
        together.wait(timeout=60)
        inside.pop()
        return "Hi"

    with endpoint(script) as server:
        use(server.url, many(12), concurrency=4)
    assert max(counts) == 4


@pytest.mark.parametrize(
    ("answer", "kind"),
    [
        (error(401, f"Incorrect key {KEY}"), EndpointError),
        (error(404, f"No such page {KEY}"), EndpointError),
        (error(400, "The model `x` does not exist"), EndpointError),
        (error(429, code="insufficient_quota"), EndpointError),
        (error(400, code="context_length_exceeded"), PromptTooLong),
        (error(400, f"Bad {KEY}"), RequestRefused),
        (chat("", "content_filter"), RequestRefused),
    ],
)
def test_a_lasting_error_is_not_retried_and_hides_the_key(answer, kind):
    with endpoint(lambda body: answer) as server, pytest.raises(kind) as caught:
        use(server.url)
    assert len(server.requests) == 1
    assert KEY not in "".join(traceback.format_exception(caught.value))


def test_the_key_is_hidden_after_the_last_attempt_too():
    with endpoint(lambda body: error(500, KEY)) as server, pytest.raises(RequestFailed) as caught:
        use(server.url)
    assert KEY not in "".join(traceback.format_exception(caught.value)) + repr(Endpoint("url", "model", KEY))


def test_a_key_that_was_not_given_is_not_sent(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    with endpoint(lambda body: "Hi") as server:
        use(server.url, api_key=None)
    assert KEY not in "".join(server.keys)


def test_the_probe_names_what_is_wrong():
    with (
        endpoint(lambda body: error(404)) as server,
        pytest.raises(EndpointError, match="lists: listed-model"),
    ):
        use(server.url, Client.probe)
    with socket.socket() as unused, pytest.raises(EndpointError, match="Nothing answers"):
        unused.bind(("127.0.0.1", 0))
        use(f"http://127.0.0.1:{unused.getsockname()[1]}/v1", Client.probe)


def test_a_server_that_wants_the_newer_name_for_the_token_limit_gets_it():
    refusal = error(400, "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead.")
    answers = itertools.chain([refusal], itertools.repeat("Hi"))
    with endpoint(lambda body: next(answers)) as server:
        use(server.url)
    assert server.requests[-1]["max_completion_tokens"] == 5 and "max_tokens" not in server.requests[-1]
