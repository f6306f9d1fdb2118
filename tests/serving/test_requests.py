"""What is refused, and how prompts are rendered, without Ray."""

import json
import shutil
import socket

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bmc_platform.data.rendering import prompt_ids
from bmc_platform.data.templates import load_tokenizer, template_source
from bmc_platform.errors import UserError
from bmc_platform.serving import command
from bmc_platform.serving.prompting import Prompter
from bmc_platform.serving.protocol import ApiError, ChatBody, CompletionBody
from bmc_platform.serving.replies import Speller
from bmc_platform.serving.settings import ServeSettings
from tests.engine import oracle
from tests.serving.support import QUESTION
from tests.support import tiny

VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["role", "content", "1"]), inner)
    ),
    max_leaves=5,
)


def parse(kind, **options):
    given = {"messages": QUESTION} if kind is ChatBody else {"prompt": "Hi"}
    return kind.parse(json.dumps({"model": "tiny", **given, **options}).encode())


@pytest.fixture(scope="module")
def prompter(tiny_model):
    return Prompter(str(tiny_model), None, None)


@pytest.mark.parametrize(
    ("kind", "options", "said"),
    [
        (ChatBody, {"tools": [{"type": "function"}]}, "'tools' is not supported"),
        (ChatBody, {"echo": True}, "'echo' is not supported"),
        (ChatBody, {"": 1}, "is not supported"),
        (ChatBody, {"messages": [QUESTION[0] | {"audio": {"id": "1"}}]}, "'messages.audio' is not supported"),
        (ChatBody, {"stream": True, "stream_options": {"include_obfuscation": True}}, "include_obfuscation"),
        (ChatBody, {"temperature": "hot"}, "temperature"),
        (ChatBody, {"top_logprobs": 3}, "needs logprobs"),
        (ChatBody, {"max_tokens": 3, "max_completion_tokens": 4}, "not both"),
        (ChatBody, {"continue_final_message": True}, "the assistant's"),
        (ChatBody, {"add_generation_prompt": False}, "opposite"),
        (ChatBody, {"stop": ["x"] * 33}, "stop"),
        (ChatBody, {"stream_options": {"include_usage": True}}, "needs stream"),
        (CompletionBody, {"suffix": "end"}, "'suffix' is not supported"),
        (CompletionBody, {"best_of": 2}, "'best_of' is not supported"),
        (CompletionBody, {"prompt": ["a"] * 20, "n": 20}, "256 completions"),
        (CompletionBody, {"stream": True, "echo": True, "logprobs": 1}, "cannot be streamed"),
    ],
)
def test_what_is_not_honoured_is_refused(kind, options, said):
    with pytest.raises(ApiError, match=said):
        parse(kind, **options)


def test_declining_a_feature_is_not_asking_for_it():
    assert parse(ChatBody, tools=[], stop=None, response_format={"type": "text"}) == parse(ChatBody)
    assert parse(ChatBody, messages=[QUESTION[0] | {"refusal": None, "annotations": []}])


@pytest.mark.parametrize(
    "raw", [b"", b"[]", b"\xff", b'{"model": NaN}', b"[" * 10**5, b'{"model": "\\ud800"}']
)
def test_a_body_that_is_no_json_object_is_refused(raw):
    with pytest.raises(ApiError, match="JSON"):
        ChatBody.parse(raw)


@pytest.mark.parametrize("kind", [ChatBody, CompletionBody])
@given(data=st.data())
def test_any_value_gives_requests_or_a_400(kind, prompter, data):
    options = data.draw(st.dictionaries(st.sampled_from(list(kind.model_fields)), VALUES, max_size=2))
    try:
        assert prompter.requests(parse(kind, **options))
    except ApiError as error:
        assert error.status == 400


@pytest.mark.parametrize("template", [None, "instruction"])
def test_served_ids_are_the_trained_ids(tiny_model, template):
    prompter = Prompter(str(tiny_model), template and template_source(template), None)
    messages = [{"role": "system", "content": "Be brief."}, *QUESTION]
    (request,) = prompter.requests(parse(ChatBody, messages=messages))
    assert request.prompt_ids == prompt_ids(load_tokenizer(str(tiny_model), template), messages)


def test_a_reply_with_too_many_scores_is_refused(prompter):
    options = {"prompt": [5] * 1000, "echo": True, "logprobs": 20, "max_tokens": 0}
    assert len(prompter.requests(parse(CompletionBody, **options, n=40))) == 40
    with pytest.raises(ApiError, match="log-probabilities"):
        prompter.requests(parse(CompletionBody, **options, n=60))


@pytest.mark.parametrize("make", [tiny.make_tokenizer, oracle.byte_fallback_tokenizer])
def test_tokens_that_split_a_character_give_its_bytes(make):
    tokenizer, text = make(), "a猫 é🙂\ufffda"
    speller, ids = Speller(tokenizer), tokenizer.encode(text)
    assert b"".join(map(speller.utf8, ids)) == text.encode()
    assert sum(map(speller.characters, ids)) == len(text)
    assert [speller.token(token) for token in ids[:2]] == ["a", "bytes:\\xe7"]


def test_a_base_model_completes_and_says_how_to_chat(tiny_model, tmp_path):
    base = shutil.copytree(tiny_model, tmp_path / "base", ignore=shutil.ignore_patterns("*.jinja"))
    prompter = Prompter(str(base), None, None)
    assert prompter.requests(parse(CompletionBody))[0].prompt_ids == prompter.tokenizer.encode("Hi")
    with pytest.raises(ApiError, match="--template"):
        prompter.requests(parse(ChatBody))


def test_mistakes_are_found_before_ray_starts(tiny_model, monkeypatch):
    def refused(said, **options):
        with pytest.raises(UserError, match=said):
            settings = ServeSettings.parse({"model": [str(tiny_model)], "port": 0} | options)
            command.run(settings, lambda _: pytest.fail("Ray was asked for"))

    monkeypatch.delenv("BMC_API_KEY", raising=False)
    refused("needs an API key", host="0.0.0.0")
    refused("MY_KEY is not set", api_key_env="MY_KEY")
    refused("No model at", model=["./no/such/folder"])
    refused("Cannot read the template", template="missing.jinja")
    refused("same name", model=["a", "a"])
    refused("one name for each", name=["a", "b"])
    with socket.create_server(("127.0.0.1", 0)) as taken:
        refused("already in use", port=taken.getsockname()[1])
