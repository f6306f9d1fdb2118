import pytest

from bmc_platform.errors import UserError
from bmc_platform.generation import endpoint
from bmc_platform.generation.requests import Request
from bmc_platform.generation.settings import GenerationSettings
from tests.bridging.server import MODEL, completion, error, serving

MESSAGES = [{"role": "user", "content": "Go."}]


def complete(server, rows, **values):
    settings = GenerationSettings(endpoint=server.url, concurrency=1, **values)
    writer = endpoint.EndpointWriter(MODEL, settings, endpoint.probe(MODEL, settings))
    futures = [writer.submit(Request(row, MESSAGES, expected_tokens=36)) for row in range(rows)]
    return [future.result() for future in futures]


def limits(server):
    return [call.body.get("max_tokens") for call in server.calls]


async def done(call):
    return "Done."


@pytest.mark.parametrize("unfinished", ["<think>Let me see", ""])
def test_a_model_that_reasons_is_given_room_from_then_on(unfinished):
    async def reason(call):
        return "Done." if call.body["max_tokens"] > 1000 else completion(unfinished, "length")

    with serving(reason) as server:
        completions = complete(server, 3)
        assert [(c.text, c.completion_tokens) for c in completions] == [
            ("Done.", 20),
            ("Done.", 10),
            ("Done.", 10),
        ]
        assert limits(server) == [200, 8392, 8392, 8392]
        server.calls.clear()
        assert complete(server, 1, max_tokens=50)[0].cut_off
        assert limits(server) == [50]


def test_a_model_that_rambles_is_not_given_room():
    async def ramble(call):
        return completion("and so on " * 4, "length")

    with serving(ramble) as server:
        assert complete(server, 1)[0].cut_off
    assert limits(server) == [200]


def test_room_that_the_server_refuses_leaves_the_answer_cut_off():
    async def capped(call):
        too_much = call.body["max_tokens"] > 4096
        return error(400, "max_tokens is too large") if too_much else completion("<think>", "length")

    with serving(capped) as server:
        (answer,) = complete(server, 1)
    assert answer.cut_off and not answer.fault


def test_a_tokenizer_that_needs_more_tokens_is_given_them():
    async def dense(call):
        fits = call.body["max_tokens"] > 300
        return completion("Done." if fits else "Do", "stop" if fits else "length", prompt_tokens=315)

    with serving(dense) as server:
        assert complete(server, 1)[0].text == "Done."
    assert limits(server) == [200, 344]


def test_a_limit_that_does_not_fit_the_context_gives_way_to_what_does():
    async def small_context(call):
        return error(400, "The maximum context length is 128") if "max_tokens" in call.body else "Done."

    with serving(small_context) as server:
        assert complete(server, 1)[0].text == "Done."


def test_an_answer_that_fills_its_limit_is_cut_off_whatever_the_server_says():
    async def untruthful(call):
        return completion("and so on", "stop", completion_tokens=call.body["max_tokens"])

    with serving(untruthful) as server:
        assert complete(server, 1, max_tokens=3)[0].cut_off


def test_the_default_temperature_gives_way_to_the_server_but_the_users_does_not():
    def own_temperature_only(body):
        return error(400, "Unsupported value: 'temperature'") if "temperature" in body else None

    with serving(done, check=own_temperature_only) as server:
        assert complete(server, 1)[0].text == "Done."
        with pytest.raises(UserError, match="temperature"):
            complete(server, 1, temperature=0)


def test_sampling_is_seeded_by_row():
    with serving(done) as server:
        for seed in (0, 0, 1):
            complete(server, 2, temperature=0.7, seed=seed)
    seeds = [call.body["seed"] for call in server.calls]
    assert seeds[:2] == seeds[2:4] and len(set(seeds)) == 4
