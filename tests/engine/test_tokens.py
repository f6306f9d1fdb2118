import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from bmc_platform.generation.engine_answer import sample
from bmc_platform.generation.engine_text import TextStream
from tests.engine.oracle import byte_fallback_tokenizer
from tests.support import tiny

TOKENIZER = tiny.make_tokenizer()
TEXT = st.text("ab \né猫🙂", max_size=30)


@given(prompt=TEXT, text=TEXT, stop=TEXT.map(lambda text: text[:3]))
def test_streamed_text_is_the_text_up_to_the_stop_string(prompt, text, stop):
    stream, parts = TextStream(TOKENIZER, TOKENIZER.encode(prompt), [stop]), []
    for token in TOKENIZER.encode(text):
        stream.add(token)
        parts.append(stream.take())
    stream.finish()
    assert "".join([*parts, stream.take(final=True)]) == (text.split(stop)[0] if stop else text)
    assert stream.stopped == bool(stop and stop in text)


def test_a_sentencepiece_continuation_keeps_its_spaces():
    words = Tokenizer(models.WordLevel({"▁one": 0, "▁two": 1, "<s>": 2}))
    words.pre_tokenizer, words.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    stream = TextStream(PreTrainedTokenizerFast(tokenizer_object=words, bos_token="<s>"), before=[0])
    for token in (1, 2, 0):
        stream.add(token)
    assert stream.text == " two one"


def test_characters_spelt_in_bytes_survive_the_end_of_the_prompt():
    tokenizer = byte_fallback_tokenizer()
    stream = TextStream(tokenizer, before=tokenizer.encode("猫猫"))
    for token in tokenizer.encode("犬🙂"):
        stream.add(token)
    assert stream.text == "犬🙂"


@pytest.mark.parametrize(
    ("top_p", "shares"), [(1, [0.1, 0.5, 0.15, 0.25]), (0.7, [0, 2 / 3, 0, 1 / 3]), (0, [0, 1, 0, 0])]
)
def test_samples_follow_the_nucleus(top_p, shares):
    random, weights = np.random.default_rng(0), np.array([0.2, 1, 0.3, 0.5], dtype=np.float32)
    drawn = np.bincount([sample(weights, top_p, random) for _ in range(5000)], minlength=4) / 5000
    assert drawn == pytest.approx(shares, abs=0.02)
    assert list(drawn == 0) == [share == 0 for share in shares]
