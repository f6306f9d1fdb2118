"""The ids that are trained, against the tokenizer's own `apply_chat_template`."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bmc_platform.data.rendering import end_of_turn_ids, prompt_ids, spells_delimiter
from tests.data.samples import assistant, tokenize_conversation, tokenize_pair, trained_text, user
from tests.data.vocabularies import END_OF_TURN, KINDS, TEMPLATES

words = st.sampled_from(
    ["We", " add", " the", "answer", "7", " ", "\n", "\n\n", ".", "é", "中", "🙂", "{{ x }}"]
)
text = st.lists(words, min_size=1, max_size=8).map("".join).filter(str.strip)


@pytest.fixture(scope="module", params=TEMPLATES)
def family(request):
    return request.param


@pytest.fixture(scope="module", params=KINDS)
def tokenizer(request, tokenizer_of, family):
    return tokenizer_of(request.param, family)


def official(tokenizer, messages, **options):
    return tokenizer.apply_chat_template(messages, return_dict=False, **options)


def spelling(tokenizer, ids):
    """The tokens' own text. Decoding would hide a stray leading-space marker."""
    return tokenizer.decode([tokenizer.convert_tokens_to_ids("<s>"), *ids]).removeprefix("<s>")


def dialogue(turns):
    return [(user, assistant)[index % 2](turn) for index, turn in enumerate(turns)]


@settings(max_examples=30)
@given(st.lists(text, min_size=3, max_size=3), st.booleans(), text)
def test_a_pair_is_the_served_prompt_and_then_the_rest_of_the_template(tokenizer, family, turns, long, reply):
    prompt = dialogue(turns if long else turns[:1])
    pair, _ = tokenize_pair(tokenizer, prompt, reply, "Something else")
    assert pair.prompt_ids == official(tokenizer, prompt, add_generation_prompt=True)
    assert pair.prompt_ids == prompt_ids(tokenizer, prompt)

    whole = official(tokenizer, [*prompt, assistant(reply)])
    stop = tokenizer.convert_tokens_to_ids(END_OF_TURN[family])
    whole = whole[: len(whole) - whole[::-1].index(stop)]
    if whole[: len(pair.prompt_ids)] == pair.prompt_ids:
        assert pair.prompt_ids + pair.chosen_ids == whole
    assert spelling(tokenizer, pair.prompt_ids + pair.chosen_ids) == spelling(tokenizer, whole)
    assert pair.chosen_ids.index(stop) == len(pair.chosen_ids) - 1


@settings(max_examples=15)
@given(st.lists(text, min_size=4, max_size=4))
def test_each_reply_of_a_conversation_is_trained_after_the_text_it_is_served(tokenizer, family, turns):
    messages = dialogue(turns)
    sequences, _ = tokenize_conversation(tokenizer, messages)
    assert len(sequences) == (2 if family == "reasoning" else 1)
    replies = []
    for sequence in sequences:
        mask = bytes(sequence.trained) + b"\0"
        for start in (index for index in range(1, len(mask)) if mask[index] > mask[index - 1]):
            replies.append((sequence.input_ids[:start], sequence.input_ids[start : mask.index(0, start)]))
    for (context, reply), index in zip(replies, (1, 3), strict=True):
        pair, _ = tokenize_pair(tokenizer, messages[:index], messages[index], "Something else")
        assert spelling(tokenizer, context) == spelling(tokenizer, pair.prompt_ids)
        assert reply == pair.chosen_ids


@pytest.mark.parametrize("kind", KINDS)
def test_a_response_does_not_swallow_the_last_prompt_token(tokenizer_of, kind):
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    tokenizer = tokenizer_of(kind, template + "{% if add_generation_prompt %}assistant: {% endif %}")
    pair, _ = tokenize_pair(tokenizer, "Sum?", "add", "take")
    whole = official(tokenizer, [user("Sum?"), assistant("add")])
    assert whole[: len(pair.prompt_ids)] != pair.prompt_ids, "the space and the word should merge"
    assert pair.prompt_ids == official(tokenizer, [user("Sum?")], add_generation_prompt=True)
    assert spelling(tokenizer, pair.chosen_ids) == "add</s>"


def test_special_tokens_appear_as_often_as_the_template_writes_them(tokenizer, family):
    assert tokenizer("x")["input_ids"][0] == tokenizer.bos_token_id
    assert tokenizer.pad_token_id == tokenizer.eos_token_id
    pair, _ = tokenize_pair(tokenizer, "Sum?", "7", "8")
    ids = pair.prompt_ids + pair.chosen_ids
    assert ids.count(tokenizer.bos_token_id) == (family in ("llama3", "mistral", "instruction"))
    assert ids.count(tokenizer.eos_token_id) == (END_OF_TURN[family] == "</s>")
    assert ids[-1] == end_of_turn_ids(tokenizer)[0] == tokenizer.convert_tokens_to_ids(END_OF_TURN[family])
    [sequence], _ = tokenize_conversation(tokenizer, [user("Sum?"), assistant("7")])
    assert (sequence.input_ids, sequence.trained[-1]) == (ids, 1)


def test_a_delimiter_anywhere_in_a_row_sets_it_aside(tokenizer, family):
    written = {"mistral": ["[INST]", "[/INST]"], "instruction": ["### Instruction:", "### Response:"]}
    for delimiter in [END_OF_TURN[family], "<s>", *written.get(family, [])]:
        spelt = f"a {delimiter} b"
        assert spells_delimiter(tokenizer, spelt)
        for row in (
            (spelt, "x", "y"),
            ("q", spelt, "y"),
            ("q", "x", assistant("y", reasoning_content=spelt)),
        ):
            assert tokenize_pair(tokenizer, *row)[1]["dropped"] == {"spells_delimiter": 1}
        _, summary = tokenize_conversation(tokenizer, [user("q"), assistant("a")], [{"description": spelt}])
        assert summary["dropped"] == {"spells_delimiter": 1}
    assert not spells_delimiter(tokenizer, "The user asks the assistant: <b>### Title</b> <think>[1]</think>")


def test_an_overlong_pair_is_set_aside_at_exactly_the_limit(tokenizer):
    pair, _ = tokenize_pair(tokenizer, "Sum?", "7", "We add the answer")
    length = len(pair.prompt_ids + pair.rejected_ids)
    assert tokenize_pair(tokenizer, "Sum?", "7", "We add the answer", max_length=length)[0] == pair
    _, summary = tokenize_pair(tokenizer, "Sum?", "7", "We add the answer", max_length=length - 1)
    assert summary["dropped_rows"] == {"too_long": [1]}


def test_truncation_keeps_text_and_the_end_of_turn_and_never_makes_twins(tokenizer):
    row = ("Sum?", "We add the answer 7 and more", "We add the answer 8 and so much more")
    whole, _ = tokenize_pair(tokenizer, *row)
    outcomes = set()
    for limit in range(len(whole.prompt_ids), len(whole.prompt_ids + whole.rejected_ids)):
        pair, summary = tokenize_pair(tokenizer, *row, max_length=limit, truncate=True)
        outcomes |= set(summary["dropped"]) or {"kept"}
        if pair:
            assert (
                pair.truncated
                and pair.prompt_ids == whole.prompt_ids
                and pair.chosen_ids != pair.rejected_ids
            )
            for cut, full in ((pair.chosen_ids, whole.chosen_ids), (pair.rejected_ids, whole.rejected_ids)):
                assert 2 <= len(cut) <= limit - len(pair.prompt_ids)
                assert cut == [*full[: len(cut) - 1], full[-1]]
    assert outcomes == {"too_long", "identical", "kept"}


def test_a_truncated_conversation_keeps_whole_turns_where_it_can(tokenizer_of):
    tokenizer = tokenizer_of("byte_level", "chatml")
    messages = dialogue(["Sum?", "We add the answer", "More?", "We take"])
    [first], _ = tokenize_conversation(tokenizer, messages[:2])
    length = len(first.input_ids)
    assert tokenize_conversation(tokenizer, messages, max_length=length + 3)[1]["dropped"] == {"too_long": 1}
    [kept], _ = tokenize_conversation(tokenizer, messages, max_length=length + 3, truncate=True)
    assert kept.truncated and kept.input_ids == first.input_ids
    [cut], _ = tokenize_conversation(tokenizer, messages, max_length=length - 1, truncate=True)
    assert trained_text(tokenizer, cut) == "We add the<|im_end|>"
