"""Encoding word by word gives the ids of the whole text, or is not used."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from bmc_platform.data import words
from bmc_platform.data.reading import read_pairs
from bmc_platform.data.templates import load_tokenizer
from tests.data import vocabularies
from tests.data.samples import read, texts

PARTS = [
    "a",
    "We",
    "'s",
    "12",
    ".",
    "e\u0301",
    "中",
    "<s>",
    " ",
    "  ",
    "\n",
    "\r\n",
    "\t",
    "\xa0",
    "\u3000",
    "\x1f",
]
PATTERNS = {
    "llama3": r"(?i:'s|'t)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}|"
    r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    "across spaces": r" ?\p{L}+(?: \p{L}+)?|\s+|.",
}


def trained(pattern=None, normalizer=None):
    """Its merges join every kind of character that its pattern lets meet."""
    backend = Tokenizer(models.BPE())
    backend.normalizer = normalizer
    steps = [pre_tokenizers.Split(Regex(PATTERNS[pattern]), "isolated")] if pattern else []
    bytes_step = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not pattern)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*steps, bytes_step])
    corpus = [a + b + c for a in PARTS for b in PARTS for c in PARTS]
    backend.train_from_iterator(corpus, trainers.BpeTrainer(special_tokens=["<s>"], show_progress=False))
    return PreTrainedTokenizerFast(tokenizer_object=backend)


@pytest.fixture(scope="module", params=[(), ("llama3",), ("llama3", normalizers.NFC())])
def encoder(request):
    return words.WordEncoder(trained(*request.param))


@settings(max_examples=100)
@given(st.lists(st.lists(st.sampled_from(PARTS), max_size=14).map("".join), min_size=1, max_size=4))
def test_any_text_has_the_ids_of_the_whole_and_memory_is_bounded(encoder, monkeypatch, given_texts):
    monkeypatch.setattr(words, "CHARACTERS_REMEMBERED", 200)
    assert encoder.by_word
    assert encoder.encode(given_texts) == encoder.tokenizer(given_texts)["input_ids"]
    assert sum(map(len, encoder.known)) <= 200 + sum(map(len, given_texts))


def test_a_tokenizer_that_sees_across_spaces_gets_whole_texts(tokenizer_of):
    stripping = trained()
    stripping.add_tokens([AddedToken("<|end|>", rstrip=True)])
    pieces = [tokenizer_of(kind, "chatml") for kind in vocabularies.KINDS[1:]]
    for tokenizer in (trained("across spaces"), trained(None, normalizers.Strip()), stripping, *pieces):
        assert not words.splits_at_spaces(tokenizer)


@pytest.mark.slow
def test_real_text_has_the_real_tokenizers_ids(shared_data, smollm):
    encoder = words.WordEncoder(load_tokenizer(str(smollm)))
    assert encoder.by_word
    for name in ("ultrafeedback_flat.jsonl", "dpo_mix_zh.json"):
        given_texts = [
            text for row in texts(read(shared_data / "preferences" / name, read_pairs)[0]) for text in row
        ]
        assert encoder.encode(given_texts) == encoder.tokenizer(given_texts, verbose=False)["input_ids"]
