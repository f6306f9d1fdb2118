import json
import subprocess
import sys
from dataclasses import replace

import pyarrow as pa
import pytest

from bmc_platform.data.diff import edit_distance, token_diff
from bmc_platform.data.prepare import prepare_conversations, prepare_pairs
from bmc_platform.data.records import Pair
from bmc_platform.data.settings import TokenSettings
from bmc_platform.errors import UserError
from tests.data.samples import assistant, user
from tests.data.vocabularies import KINDS
from tests.support.tiny import sample_pairs, write_jsonl


def bridged(chosen, original_chosen, rejected="It is 8"):
    sides = [[assistant(text)] for text in (chosen, rejected, original_chosen, rejected)]
    return Pair(0, [user("Sum?")], *sides[:2], original_chosen=sides[2], original_rejected=sides[3])


@pytest.fixture
def prepare(tmp_path, chatml):
    def run(rows, settings=None, stage=prepare_pairs, **options):
        data = write_jsonl(
            tmp_path / "p.jsonl", [row.stored() if isinstance(row, Pair) else row for row in rows]
        )
        summary = stage(
            TokenSettings(data=str(data), **chatml | (settings or {})), tmp_path / "p.arrow", **options
        )
        return pa.ipc.open_file(tmp_path / "p.arrow").read_all(), summary

    return run


def test_the_file_holds_every_pair_in_order_over_many_batches(prepare, tokenizer_of, monkeypatch):
    monkeypatch.setattr("bmc_platform.data.examples.BATCH_CHARACTERS", 700)
    monkeypatch.setattr("bmc_platform.data.prepare.ROWS_IN_BATCH", 7)
    rows = sample_pairs(40)
    rows[10]["chosen"] = "<|im_end|>"
    table, summary = prepare(rows)
    assert [str(field.type.value_type) for field in list(table.schema)[1:]] == ["int32"] * 3 + ["int8"] * 2
    assert table["row"].to_pylist() == [number for number in range(1, 41) if number != 11]
    tokenizer, distances = tokenizer_of("byte_level", "chatml"), []
    for pair in table.to_pylist():
        row = rows[pair["row"] - 1]
        for side in ("chosen", "rejected"):
            whole = tokenizer.apply_chat_template(
                [user(row["prompt"]), assistant(row[side])], return_dict=False
            )
            assert pair["prompt_ids"] + pair[f"{side}_ids"] == whole[:-1]
        assert (pair["chosen_diff"], pair["rejected_diff"]) == token_diff(
            pair["chosen_ids"], pair["rejected_ids"]
        )
        distances.append(edit_distance(pair["chosen_ids"], pair["rejected_ids"]))
    assert (summary["rows"], summary["pairs"], summary["dropped"]) == (40, 39, {"spells_delimiter": 1})
    assert summary["edit_distance"] == pytest.approx(sum(distances) / 39)


def test_both_sources_of_a_bridged_file_keep_the_same_rows(prepare, tokenizer_of):
    long = "seven " * 60
    rows = [
        bridged("It is 7", "Seven"),
        bridged(long, "7"),
        bridged("It is 7", long),
        bridged("It is 6", "Six"),
    ]
    decode = tokenizer_of("byte_level", "chatml").decode
    for source, winners in (("bridged", ["It is 7", "It is 6"]), ("original", ["Seven", "Six"])):
        table, summary = prepare(rows, {"max_length": 64}, source=source)
        assert [decode(ids[:-1]) for ids in table["chosen_ids"].to_pylist()] == winners
        assert summary["dropped_rows"] == {"too_long": [2, 3]}


@pytest.mark.parametrize(
    ("source", "cure"),
    [("bridged", "bmc bridge.*dpo-mc"), ("continued", "bmc pairs"), ("weighted", "bmc weigh")],
)
def test_a_file_that_lacks_the_methods_pairs_is_refused_before_the_model_is_needed(prepare, source, cure):
    with pytest.raises(UserError, match=cure):
        prepare(sample_pairs(3), {"model": "/no/such/model"}, source=source)


def test_distance_splits_rank_by_the_original_pairs(prepare):
    tails = [9, 1, 7, 3, 11, 5]
    rows = [bridged("It is 8" + " add" * (12 - tail), "It is 8" + " add" * tail) for tail in tails]
    for index, expected in ((1, [2, 4]), (2, [3, 6]), (3, [1, 5])):
        table, summary = prepare(rows, source="bridged", distance_split=(index, 3))
        assert (table["row"].to_pylist(), summary["dropped"]) == (expected, {"other_split": 4})
    with pytest.raises(UserError, match="too few for 7"):
        prepare(rows, distance_split=(1, 7))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("family", ["llama3", "mistral", "reasoning"])
def test_weighted_spans_land_on_the_tokens_of_their_characters(
    prepare, base_model, template_file, tokenizer_of, kind, family
):
    text = "\n We add the answer "
    spans = [
        {"start": text.index(word), "end": text.index(word) + 3, "weight": weight}
        for word, weight in (("add", 0.5), ("answer", 1))
    ]
    pair = Pair(
        0, [user("Sum?")], [assistant(text)], [assistant("No")], chosen_spans=spans, rejected_spans=[]
    )
    table, _ = prepare(
        [pair], {"model": base_model(kind), "template": template_file(family)}, source="weighted"
    )
    [row], decode = table.to_pylist(), tokenizer_of(kind, family).decode
    weights = zip(row["chosen_ids"], row["chosen_weights"], strict=True)
    assert [(decode([token]).strip(), weight) for token, weight in weights if weight] == [
        ("add", 0.5),
        ("answer", 1),
    ]
    assert row["rejected_weights"] == [0] * len(row["rejected_ids"])


def test_a_weight_out_of_range_is_not_trained_on(prepare):
    pair = replace(
        bridged("7", "Seven"), chosen_spans=[{"start": 0, "end": 1, "weight": 5}], rejected_spans=[]
    )
    with pytest.raises(UserError, match="a weight from 0 to 1"):
        prepare([pair], source="weighted")


def test_mostly_overlong_pairs_stop_with_the_cure_and_leave_no_file(prepare, tmp_path):
    with pytest.raises(UserError, match=r"the limit is 8.*--max-length"):
        prepare(sample_pairs(5), {"max_length": 8})
    assert [path.name for path in tmp_path.iterdir()] == ["p.jsonl"]


def test_only_the_assistants_tokens_of_a_conversation_are_trained(prepare, tokenizer_of):
    messages = [user("Sum?"), assistant("7"), user("Sure?"), assistant("Yes")]
    table, summary = prepare([{"messages": messages}], stage=prepare_conversations)
    [row], tokenizer = table.to_pylist(), tokenizer_of("byte_level", "chatml")
    assert row["input_ids"] == tokenizer.apply_chat_template(messages, return_dict=False)[:-1]
    trained = [token for token, on in zip(row["input_ids"], row["trained"], strict=True) if on]
    assert tokenizer.decode(trained) == "7<|im_end|>Yes<|im_end|>"
    assert (summary["conversations"], summary["trained_tokens"]) == (1, len(trained))


def test_a_turn_of_weight_zero_is_context_only(prepare, tokenizer_of):
    messages = [user("Sum?"), assistant("8", weight=0), user("Sure?"), assistant("7")]
    [row] = prepare([{"messages": messages}], stage=prepare_conversations)[0].to_pylist()
    trained = [token for token, on in zip(row["input_ids"], row["trained"], strict=True) if on]
    assert tokenizer_of("byte_level", "chatml").decode(trained) == "7<|im_end|>"


def test_reading_imports_nothing_heavy():
    code = (
        "import sys, json; from bmc_platform.data import reading, rendering, settings, summary, templates;"
        "print(json.dumps(list(sys.modules)))"
    )
    loaded = json.loads(subprocess.check_output([sys.executable, "-c", code]))
    assert not {"torch", "transformers", "pyarrow", "numpy", "datasets", "ray"} & set(loaded)
