"""The faster encoder gives the tokenizer's own ids, or is not used."""

import json
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from bmc_platform.data import bulk
from bmc_platform.data.templates import load_tokenizer
from tests.data import vocabularies
from tests.data.samples import read, texts

PARTS = [*"aS1.é\u0301中 \n\r\t\xa0\u3000\x1f\0", "We", "'s", "'LL", "123", "<s>", "  "]
LLAMA3, QWEN = bulk.KNOWN_PATTERNS


@pytest.fixture(autouse=True)
def from_the_first_text(monkeypatch):
    monkeypatch.setattr(bulk, "CHARACTERS_BEFORE_SWITCH", 0)


def byte_level(model, pattern=None, normalizer=None):
    backend = Tokenizer(model)
    backend.normalizer = normalizer
    steps = [pre_tokenizers.Split(Regex(pattern), "isolated")] if pattern else []
    bytes_step = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not pattern)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*steps, bytes_step])
    return backend


def trained(pattern=None, normalizer=None):
    """Its merges join every kind of character that its pattern lets meet. Most bytes have no token."""
    backend = byte_level(models.BPE(), pattern, normalizer)
    corpus = [a + b + c for a in PARTS for b in PARTS for c in PARTS]
    backend.train_from_iterator(corpus, trainers.BpeTrainer(special_tokens=["<s>"], show_progress=False))
    return backend


def encoder_of(backend):
    return bulk.BulkEncoder(PreTrainedTokenizerFast(tokenizer_object=backend))


def assert_same_ids(encoder, given_texts):
    assert encoder.encode(given_texts) == encoder.tokenizer(given_texts, verbose=False)["input_ids"]


@pytest.fixture(scope="module", params=[(), (LLAMA3,), (QWEN, normalizers.NFC())])
def encoder(request):
    return encoder_of(trained(*request.param))


@settings(max_examples=100)
@given(st.lists(st.lists(st.sampled_from([*PARTS, "z"]), max_size=14).map("".join), min_size=1, max_size=4))
def test_any_text_has_the_tokenizers_ids(encoder, given_texts):
    assert encoder.twin
    assert_same_ids(encoder, given_texts)


@pytest.mark.parametrize("ignore_merges", [False, True])
def test_only_merges_that_tiktoken_would_follow_are_given_to_it(ignore_merges):
    chance, outcomes = random.Random(0), set()
    words = ["".join(chance.choices("ab", k=chance.randint(1, 9))) for _ in range(300)]
    for _ in range(100):
        tokens, merges = ["a", "b"], []
        for _ in range(5):
            merges.append(merge := (chance.choice(tokens), chance.choice(tokens)))
            tokens = list(dict.fromkeys([*tokens, "".join(merge)]))
        vocabulary = {token: number for number, token in enumerate(tokens)}
        backend = byte_level(models.BPE(vocabulary, list(dict.fromkeys(merges)), ignore_merges=ignore_merges))
        outcomes.add(bool(twin := bulk.tiktoken_twin(backend)))
        if twin:
            assert [twin.encode(word) for word in words] == [backend.encode(word).ids for word in words]
    assert outcomes == {True, False}


def test_other_tokenizers_do_their_own_work(tokenizer_of):
    plain = trained().to_str()
    stripping, competing = Tokenizer.from_str(plain), Tokenizer.from_str(plain)
    stripping.add_special_tokens([AddedToken("<|end|>", rstrip=True)])
    competing.add_special_tokens(["<s>a"])
    lowering = Tokenizer.from_str(json.dumps(json.loads(plain) | {"normalizer": {"type": "Lowercase"}}))
    others = [tokenizer_of(kind, "chatml").backend_tokenizer for kind in vocabularies.KINDS]
    assert not any(map(bulk.tiktoken_twin, [stripping, competing, lowering, *others]))


@pytest.mark.slow
def test_real_text_and_rare_characters_have_the_real_tokenizers_ids(shared_data, smollm):
    encoder = bulk.BulkEncoder(load_tokenizer(str(smollm)))
    assert encoder.twin
    for name in ("ultrafeedback_flat.jsonl", "dpo_mix_zh.json"):
        rows = texts(read(shared_data / "preferences" / name)[0])
        assert_same_ids(encoder, [text for row in rows for text in row])
    characters = map(chr, [*range(0x3400), *range(0xA000, 0xAC00), *range(0xF900, 0x20000, 3)])
    assert_same_ids(encoder, [f"a {c}'s 1{c}  {c}." for c in characters])
    assert_same_ids(encoder, [run * bulk.LONGEST_TEXT for run in (" ", "a", "\n")])
