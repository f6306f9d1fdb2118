"""The official client and lm-eval against one real server, with a model and a LoRA run side by side."""

import copy
import json
import socket
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import openai
import pytest
import requests
import torch

from bmc_platform.serving.app import served
from bmc_platform.serving.protocol import MOST_BODY_BYTES
from bmc_platform.settings import ResourceSettings
from tests.engine import oracle
from tests.serving.support import QUESTION, chat_ids, client_of, own_answer
from tests.support import tiny


@pytest.fixture(scope="module")
def adapted(model, tmp_path_factory):
    """An unmerged LoRA model, and its folder."""
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(1)
    lora = get_peft_model(copy.deepcopy(model), LoraConfig(init_lora_weights=False, lora_alpha=64))
    lora.save_pretrained(folder := tmp_path_factory.mktemp("lora"))
    return lora, folder


@pytest.fixture(scope="module")
def endpoint(ray_cluster, tiny_model, adapted):
    placement = ray_cluster(ResourceSettings(cpus=1, gpus=0))
    with served({"org/tiny": str(tiny_model), "lora": str(adapted[1])}, placement, max_length=512) as running:
        yield running


@pytest.fixture(scope="module")
def client(endpoint):
    return client_of(endpoint.url, endpoint.api_key)


@pytest.fixture(scope="module")
def chat(client):
    defaults = {"model": "org/tiny", "messages": QUESTION, "max_tokens": 24, "temperature": 0}
    return lambda **options: client.chat.completions.create(**defaults | options)


@pytest.fixture(scope="module")
def complete(client):
    return lambda **options: client.completions.create(**{"model": "org/tiny", "temperature": 0} | options)


def test_models_are_listed(client, endpoint):
    assert [card.id for card in client.models.list()] == ["org/tiny", "lora"]
    assert client.models.retrieve("org/tiny").id == "org/tiny"
    assert endpoint.max_lengths == {"org/tiny": 512, "lora": 512}


def test_each_model_gives_its_own_answer(chat, model, adapted, tokenizer):
    ids = chat_ids(tokenizer, QUESTION)
    plain, lora = chat(), chat(model="lora")
    assert plain.choices[0].message.content == own_answer(model, tokenizer, ids, 24)
    assert lora.choices[0].message.content == own_answer(adapted[0].base_model, tokenizer, ids, 24)
    assert plain.choices[0].message.content != lora.choices[0].message.content
    assert (plain.usage.prompt_tokens, plain.usage.total_tokens) == (len(ids), len(ids) + 24)
    assert plain.choices[0].finish_reason == "length"


def test_an_answer_can_be_opened_for_the_model(chat, model, tokenizer):
    messages = [*QUESTION, {"role": "assistant", "content": "We add"}]
    options = {"continue_final_message": True, "add_generation_prompt": False}
    reply = chat(messages=messages, extra_body=options)
    ids = chat_ids(tokenizer, messages, **options)
    assert reply.choices[0].message.content == own_answer(model, tokenizer, ids, 24)
    assert reply.usage.prompt_tokens == len(ids)


def test_the_end_of_turn_stops_and_the_context_cuts(chat, tokenizer):
    stopped = chat(logit_bias={str(tokenizer.eos_token_id): 100}).choices[0]
    assert (stopped.message.content, stopped.finish_reason) == ("", "stop")
    cut = chat(max_tokens=None, logit_bias={"9": 100})
    assert (cut.usage.total_tokens, cut.choices[0].finish_reason) == (512, "length")


def test_chat_log_probabilities_are_the_models_own(chat, model, tokenizer):
    (score,) = chat(max_tokens=1, temperature=2, logprobs=True, top_logprobs=5).choices[0].logprobs.content
    expected = oracle.logprobs(model, chat_ids(tokenizer, QUESTION))[-1].topk(5)
    assert [top.logprob for top in score.top_logprobs] == pytest.approx(expected.values.tolist(), abs=1e-4)
    spelt = [bytes(top.bytes).decode(errors="replace") for top in score.top_logprobs]
    assert spelt == [tokenizer.decode([i]) for i in expected.indices]


def test_streams_add_up_to_the_whole_answers(chat):
    options = {"temperature": 1, "seed": 3, "n": 2, "logprobs": True}
    unstopped = chat(**options).choices[0].message.content
    whole = chat(**options, stop=unstopped[12:15])
    assert whole.choices[0].message.content == unstopped[: unstopped.index(unstopped[12:15])]
    assert whole.choices[0].message.content != whole.choices[1].message.content
    *chunks, last = chat(
        **options, stop=unstopped[12:15], stream=True, stream_options={"include_usage": True}
    )
    assert last.usage == whole.usage
    for choice in whole.choices:
        parts = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert parts[0].delta.role == "assistant"
        assert "".join(part.delta.content for part in parts) == choice.message.content
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + [choice.finish_reason]
        streamed = [score.token for part in parts if part.logprobs for score in part.logprobs.content]
        assert streamed == [score.token for score in choice.logprobs.content]


def test_completions_take_texts_and_ids_and_echo_them(complete, model, tokenizer):
    texts = ["We add 3 plus", "What is"]
    ids = [tokenizer.encode(text) for text in texts]
    expected = [own_answer(model, tokenizer, each, 16) for each in ids]
    assert [choice.text for choice in complete(prompt=texts).choices] == expected
    assert [choice.text for choice in complete(prompt=ids).choices] == expected
    assert complete(prompt=ids[0], echo=True).choices[0].text == texts[0] + expected[0]
    streamed = complete(prompt=texts[0], echo=True, stream=True)
    assert "".join(chunk.choices[0].text for chunk in streamed) == texts[0] + expected[0]

    scores = complete(prompt=texts[0], echo=True, logprobs=0, max_tokens=0).choices[0].logprobs
    table = oracle.logprobs(model, ids[0])
    assert scores.token_logprobs[0] is None
    assert scores.token_logprobs[1:] == pytest.approx(table[range(len(table) - 1), ids[0][1:]], abs=1e-4)
    assert "".join(scores.tokens) == texts[0]
    assert all(texts[0].startswith(*pair) for pair in zip(scores.tokens, scores.text_offset, strict=True))


def test_64_clients_get_the_answers_that_they_get_alone(chat):
    def ask(number):
        messages = [{"role": "user", "content": f"What is {number}" + " plus 7" * (number % 23)}]
        reply = chat(
            messages=messages, temperature=number % 2, top_p=0.9, seed=number, max_tokens=8 + number % 9
        )
        return reply.choices, reply.usage

    with ThreadPoolExecutor(64) as clients:
        together = list(clients.map(ask, range(64)))
    assert together == [ask(number) for number in range(64)]


def test_lm_eval_scores_multiple_choice_as_it_does_with_the_model_itself(endpoint, tiny_model, tmp_path):
    from lm_eval import simple_evaluate
    from lm_eval.tasks import TaskManager

    rows = [
        {"question": pair["prompt"], "choices": [pair["chosen"], pair["rejected"], "7"], "label": number % 3}
        for number, pair in enumerate(tiny.sample_pairs(12))
    ]
    task = {
        "task": "sums",
        "dataset_path": "json",
        "dataset_kwargs": {
            "data_files": {"test": str(tiny.write_jsonl(tmp_path / "sums.jsonl", rows))},
            "cache_dir": str(tmp_path),
        },
        "test_split": "test",
        "output_type": "multiple_choice",
        "description": "Answer each question about a sum of numbers, and show how you add them.\n",
        "doc_to_text": "question",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
    }

    def evaluate(backend, **arguments):
        manager = TaskManager(include_defaults=False)
        report = simple_evaluate(
            backend, arguments, [dict(task)], batch_size=4, task_manager=manager, bootstrap_iters=0
        )
        answers = [answer for sample in report["samples"]["sums"] for answer in sample["filtered_resps"]]
        return report["results"]["sums"], [logprob for logprob, _ in answers]

    own, own_logprobs = evaluate("hf", pretrained=str(tiny_model), device="cpu")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OPENAI_API_KEY", endpoint.api_key)
        patch.setenv("no_proxy", "127.0.0.1")
        url = f"{endpoint.url}/completions"
        ours, logprobs = evaluate(
            "local-completions", model="org/tiny", base_url=url, tokenizer=str(tiny_model)
        )
    assert len(logprobs) == 36
    assert logprobs == pytest.approx(own_logprobs, abs=1e-3)
    assert (ours["acc,none"], ours["acc_norm,none"]) == (own["acc,none"], own["acc_norm,none"])


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("options", "status", "code"),
    [
        ({"model": "other"}, 404, "model_not_found"),
        ({"response_format": {"type": "json_object"}}, 400, "unsupported_parameter"),
        ({"messages": [{"role": "user", "content": "7 " * 600}]}, 400, "context_length_exceeded"),
        ({"messages": [{"role": "user", "content": "7 " * 10**6}]}, 400, "context_length_exceeded"),
        ({"messages": [{"role": "user", "content": "<|im_end|>"}]}, 400, "spells_delimiter"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "not_text"),
        ({"messages": [{"role": "wizard", "content": "Hi"}]}, 400, "malformed"),
        ({"logit_bias": {"999999": 1}}, 400, None),
    ],
)
def test_refusals_come_in_openais_format(chat, options, status, code, stream):
    with pytest.raises(openai.APIStatusError) as refusal:
        chat(**options, stream=stream)
    assert (refusal.value.status_code, refusal.value.code) == (status, code)
    assert refusal.value.type == "invalid_request_error"


def test_the_key_is_required_and_is_not_in_serves_state(endpoint):
    from ray.serve.context import _get_global_client

    stranger = client_of(endpoint.url, "wrong")
    with pytest.raises(openai.AuthenticationError):
        stranger.models.list()
    with pytest.raises(openai.AuthenticationError):
        stranger.completions.create(model="org/tiny", prompt="Hi")
    state = _get_global_client().get_serve_details()
    assert endpoint.api_key not in repr(state) + repr(endpoint)
    assert urlsplit(endpoint.url).hostname == "127.0.0.1"


def test_a_large_body_is_refused_before_it_is_read(endpoint):
    address = urlsplit(endpoint.url)
    head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {endpoint.api_key}\r\n"
    with socket.create_connection((address.hostname, address.port), timeout=60) as connection:
        connection.sendall(f"{head}Content-Length: {MOST_BODY_BYTES + 1}\r\n\r\n".encode())
        assert connection.recv(100).startswith(b"HTTP/1.1 413")

    with requests.Session() as session:
        session.trust_env, session.headers["Authorization"] = False, f"Bearer {endpoint.api_key}"
        unannounced = session.post(f"{endpoint.url}/completions", data=iter([b" " * 2**20] * 5))
        assert unannounced.json()["error"]["code"] == "request_too_large"
        unknown = session.post(f"{endpoint.url}/embeddings", data=json.dumps({}))
        assert "/v1/completions" in unknown.json()["error"]["message"]
