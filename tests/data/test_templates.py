import importlib.util
import json
import re
import shutil
from pathlib import Path

import pytest

from bmc_platform.data.rendering import end_of_turn_ids, prompt_ids, prompt_text
from bmc_platform.data.templates import load_tokenizer
from bmc_platform.errors import UserError
from tests.data import vocabularies
from tests.data.samples import (
    CALL,
    TOOLS,
    assistant,
    system,
    tokenize_conversation,
    tokenize_pair,
    trained_text,
    user,
)

TURNS = "{% for m in messages %}<|im_start|>{{ m.role }}\nBODY<|im_end|>\n{% endfor %}"
CUE = "{% if add_generation_prompt %}<|im_start|>assistant\nOPENING{% endif %}"
WITH_TOOLS = [
    system("Be brief."),
    user("Rain?"),
    assistant("", reasoning_content="Look it up.", tool_calls=[CALL]),
    {"role": "tool", "content": "Drizzle"},
    assistant("A little."),
]
PUBLISHED = (
    *("qwen2_5", "qwen3", "qwen3_5_think", "llama3", "llama3_1", "llama3_2", "mistral", "mistral_7b_v0_3"),
    *("mistral_nemo", "gemma", "gemma3", "phi3", "phi4_mini", "tinyllama", "glm4_7", "glm4moe", "cohere"),
    *("gptoss", "smollm3", "nemotron_3_nano"),
)


def test_the_chosen_template_is_saved_with_the_tokenizer(base_model, tmp_path):
    load_tokenizer(base_model(), "instruction").save_pretrained(tmp_path)
    shutil.copy(Path(base_model()) / "config.json", tmp_path)
    assert prompt_text(load_tokenizer(str(tmp_path)), [user("Sum?")]) == (
        "<s>Below is an instruction that describes a task. Write a response that appropriately completes "
        "the request.\n\n### Instruction:\nSum?\n\n### Response:\n"
    )


def test_a_template_can_come_from_a_tokenizer_configuration(base_model, tmp_path):
    (path := tmp_path / "c.json").write_text(json.dumps({"chat_template": vocabularies.TEMPLATES["mistral"]}))
    assert prompt_text(load_tokenizer(base_model(), str(path)), [user("Hi")]) == "<s>[INST] Hi [/INST]"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{% for m in messages %}", "chat.jinja' failed"),
        ("Nothing of the messages", "rendered once"),
        ("{% for m in messages %}{{ m.content }}<|unknown|>{% endfor %}", "must end with a token"),
    ],
)
def test_a_template_that_cannot_work_is_refused_by_name(base_model, template_file, source, message):
    with pytest.raises(UserError, match=message):
        load_tokenizer(base_model(), template_file(source))


def test_a_missing_template_offers_the_instruction_template(base_model):
    with pytest.raises(UserError, match=r"no chat template.*--template instruction"):
        load_tokenizer(base_model())
    with pytest.raises(UserError, match=r"Cannot read the template alpaca.*`instruction`"):
        load_tokenizer(base_model(), "alpaca")


def test_a_template_with_no_end_of_turn_still_teaches_the_model_to_stop(tokenizer_of):
    source = "{% for m in messages %}{{ m.content }}\n{% endfor %}"
    tokenizer = tokenizer_of("byte_level", source)
    assert tokenizer.decode(tokenize_pair(tokenizer, "Sum?", "7", "8")[0].chosen_ids) == "7</s>"


@pytest.mark.parametrize("kind", vocabularies.KINDS)
def test_the_response_is_found_when_a_reply_changes_how_earlier_turns_are_rendered(tokenizer_of, kind):
    body = "{{ m.content if loop.revindex <= 2 else m.content.split('</think>')[-1] }}"
    tokenizer = tokenizer_of(kind, TURNS.replace("BODY", body) + CUE.replace("OPENING", ""))
    prompt = [user("Sum?"), assistant("<think>hmm</think>7"), user("Sure?")]
    pair, _ = tokenize_pair(tokenizer, prompt, "Yes", "No")
    assert "hmm" in tokenizer.decode(pair.prompt_ids)
    assert "hmm" not in tokenizer.apply_chat_template([*prompt, assistant("Yes")], tokenize=False)
    assert tokenizer.decode(pair.chosen_ids) == "Yes<|im_end|>"


def test_a_template_that_cues_reasoning_takes_reasoned_replies_and_names_itself_for_others(tokenizer_of):
    body = "{{ m.content.split('</think>')[-1] }}"
    tokenizer = tokenizer_of("byte_level", TURNS.replace("BODY", body) + CUE.replace("OPENING", "<think>\n"))
    pair, _ = tokenize_pair(
        tokenizer, "Sum?", "<think>\nhmm</think>7", assistant("8", reasoning_content="eh")
    )
    assert tokenizer.decode(pair.prompt_ids + pair.chosen_ids).endswith("\n<think>\nhmm</think>7<|im_end|>")
    assert tokenizer.decode(pair.rejected_ids) == "eh\n</think>\n\n8<|im_end|>"
    _, summary = tokenize_pair(tokenizer, "Sum?", "7", "8")
    assert "chat.jinja' cues a reply" in summary["dropped_examples"]["template_mismatch"]


def test_reasoning_that_a_template_strips_is_not_lost_in_silence(tokenizer_of):
    body = "{{ m.content.split('</think>')[-1] }}"
    tokenizer = tokenizer_of("byte_level", TURNS.replace("BODY", body) + CUE.replace("OPENING", ""))
    _, summary = tokenize_pair(tokenizer, "Sum?", "<think>hmm</think>7", "8")
    assert "leaves out part of the response" in summary["dropped_examples"]["template_mismatch"]


def test_a_row_that_the_template_refuses_is_set_aside_with_its_words(tokenizer_of):
    _, summary = tokenize_pair(tokenizer_of("byte_level", "mistral"), [user("a"), user("b")], "7", "8")
    assert "roles must alternate" in summary["dropped_examples"]["template_mismatch"]


@pytest.mark.parametrize("family", vocabularies.TEMPLATES)
def test_tools_and_reasoning_are_written_out_where_the_template_has_no_place_for_them(tokenizer_of, family):
    tokenizer = tokenizer_of("byte_level", family)
    sequences, _ = tokenize_conversation(tokenizer, WITH_TOOLS, TOOLS)
    trained = "".join(trained_text(tokenizer, sequence) for sequence in sequences)
    assert '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>' in trained
    assert "<think>\nLook it up.\n</think>" in trained and "Drizzle" not in trained
    assert all(
        text in tokenizer.decode(sequences[-1].input_ids) for text in ("Be brief.", "Forecasts", "Drizzle")
    )
    served = prompt_ids(tokenizer, WITH_TOOLS[:2], TOOLS)
    assert sequences[0].spelt_out and sequences[0].input_ids[: len(served)] == served


def test_calls_get_ids_where_the_template_needs_them_and_results_keep_their_call(tokenizer_of):
    body = (
        "{% for c in m.tool_calls or [] %}{{ c.id[8] + ':' + c.function.arguments | tojson }}{% endfor %}"
        "{{ m.tool_call_id[8] + ':' if m.role == 'tool' }}{{ m.content }}"
    )
    tokenizer = tokenizer_of("byte_level", TURNS.replace("BODY", body) + CUE.replace("OPENING", ""))
    calls = [CALL | {"id": "a"}, {"id": "b", "function": {"name": "weather", "arguments": {"city": "Rome"}}}]
    results = [
        {"role": "tool", "tool_call_id": name, "content": sky} for name, sky in (("b", "Sun"), ("a", "Fog"))
    ]
    text = prompt_text(tokenizer, [user("Rain?"), assistant("", tool_calls=calls), *results])
    assert all(part in text for part in ('1:{"city": "Oslo"}', '2:{"city": "Rome"}', "2:Sun", "1:Fog"))


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_templates(name):
    """TRL ships copies of them. Their markup is made into tokens of a small vocabulary."""
    if not (trl := importlib.util.find_spec("trl")):
        pytest.skip("needs trl")
    source = (Path(trl.origin).parent / "chat_templates" / f"{name}.jinja").read_text()
    tokenizer = vocabularies.byte_level(sorted(set(re.findall(r"<[|｜][\w▁]+[|｜]>|<\w+_of_turn>", source))))
    tokenizer.chat_template = source
    prompt = [system("Be brief."), user("Sum?"), assistant("7"), user("Sure?")]

    pair, summary = tokenize_pair(tokenizer, prompt, "Yes", "No")
    assert pair, summary
    assert pair.chosen_ids[-1] == end_of_turn_ids(tokenizer)[0]
    assert re.search(r"Yes ?<[^<>]+>$", tokenizer.decode(pair.chosen_ids))
    assert "Sure?" not in tokenizer.decode(pair.chosen_ids) and "Be brief." in tokenizer.decode(
        pair.prompt_ids
    )
    if not pair.spelt_out:
        assert pair.prompt_ids == tokenizer.apply_chat_template(
            prompt, add_generation_prompt=True, return_dict=False
        )

    sequences, summary = tokenize_conversation(tokenizer, WITH_TOOLS, TOOLS)
    assert sequences, summary
    trained = "".join(trained_text(tokenizer, sequence) for sequence in sequences)
    assert all(text in trained for text in ("Look it up.", "Oslo", "A little.")) and "Drizzle" not in trained
    assert all(
        text in tokenizer.decode(sequences[-1].input_ids) for text in ("Be brief.", "Forecasts", "Drizzle")
    )
    assert all(sequence.input_ids[-1] in end_of_turn_ids(tokenizer) for sequence in sequences)
