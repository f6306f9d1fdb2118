"""Published data sets, in their publishers' own formats."""

import pytest

from bmc_platform.data import inspection
from bmc_platform.data.reading import read_conversations, read_pairs, read_questions
from bmc_platform.data.settings import InspectSettings
from tests.data.samples import read

FEEDBACK = {
    "prompt": "question+passages",
    "chosen": "feedback.corrected-prediction",
    "rejected": "prediction 1",
}
FILES = {
    "preferences/ultrafeedback_flat.jsonl": (747, {"identical": 3, "empty_response": 1}, {}),
    "preferences/ultrafeedback_messages.jsonl": (12, {}, {}),
    "preferences/dpo_mix_en.json": (224, {}, {}),
    "preferences/dpo_mix_zh.json": (224, {}, {}),
    "preferences/hh_harmless.jsonl.gz": (763, {"differ_before_last_turn": 2, "empty_response": 1}, {}),
    "preferences/edits_politeness.json": (849, {"identical": 3}, {}),
    "preferences/edits_lamp.json": (104, {}, {"chosen": "postedit", "rejected": "preedit"}),
    "preferences/edits_qa_feedback.json": (368, {"identical": 4, "empty_response": 11}, FEEDBACK),
    "preferences/edits_factcheck.jsonl": (
        68,
        {"identical": 22},
        {"chosen": "revised_response", "rejected": "response"},
    ),
    "preferences/gsm8k_model_solutions.jsonl": (
        971,
        {"identical": 1},
        {"chosen": "ground_truth", "rejected": "6b_finetuning.solution"},
    ),
    "sft/alpaca_style.json": (849, {}, {}),
    "sft/bmc_qa_sft.parquet": (11_519, {}, {}),
    "sft/glaive_toolcall_en.json": (231, {}, {}),
    "sft/glaive_toolcall_zh.json": (218, {}, {}),
    "sft/reasoning_toolcall.jsonl": (29, {}, {}),
}


@pytest.mark.parametrize("name", FILES)
def test_every_file_loads(shared_data, name):
    rows, dropped, columns = FILES[name]
    reader = read_conversations if name.startswith("sft") else read_pairs
    records, summary = read(shared_data / name, reader, columns=columns)
    assert (summary["rows"], summary["dropped"], len(records)) == (
        rows,
        dropped,
        rows - sum(dropped.values()),
    )


@pytest.mark.parametrize(("name", "rows"), [("gsm8k", 7473), ("ecqa", 7598), ("qasc", 7747)])
def test_every_training_question_has_the_answer_that_its_solution_ends_on(shared_data, name, rows):
    questions, _ = read(shared_data / "benchmarks" / name / "train.jsonl.gz", read_questions)
    assert len(questions) == rows
    assert all(question.solution.strip().endswith(question.answer) for question in questions)


@pytest.mark.slow
@pytest.mark.parametrize("name", FILES)
def test_every_row_is_tokenized_or_counted_with_a_real_tokenizer(shared_data, smollm, name):
    rows, dropped, columns = FILES[name]
    result = inspection.run(InspectSettings(data=str(shared_data / name), model=str(smollm), columns=columns))
    assert result["kind"] == ("conversations" if name.startswith("sft") else "pairs")
    assert result[result["kind"]] + sum(result["dropped"].values()) == rows
    assert result["dropped"].keys() - {"too_long"} == dropped.keys()
