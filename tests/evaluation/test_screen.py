import pandas
import pytest

from bmc_platform.data import reading
from bmc_platform.data.records import Tally
from bmc_platform.data.settings import SourceSettings
from bmc_platform.errors import UserError
from bmc_platform.scoring import screen
from bmc_platform.scoring.settings import ScreenSettings
from evals.contamination import QuestionIndex
from evals.items import Item
from tests.evaluation.support import context_at
from tests.support.tiny import read_jsonl, write_jsonl

LONG = "Tom has 3 apples and buys 2 more. How many does he have?"


def run(out, data, *benchmarks, **settings):
    values = {"data": str(data), "benchmark": list(benchmarks)} | {k: str(v) for k, v in settings.items()}
    return screen.run(ScreenSettings.parse(values), context_at(out))


@pytest.mark.parametrize(
    ("prompt", "found"),
    [
        (LONG.upper().replace(" ", "  ").replace("?", " ?"), True),
        (f"Solve this.\nQ: {LONG}\nThink step by step.", True),
        (LONG.replace("3", "4"), False),
        ("what is 2 + 3", True),
        ("What is 2 - 3?", False),
        ("What is 2 + 3 + 4?", False),
        ("请回答：小明有三个苹果，又买了两个，一共几个？", True),
    ],
)
def test_a_question_is_found_through_formatting_but_not_confused_with_its_relatives(prompt, found):
    index = QuestionIndex()
    index.add(
        "quiz", [Item(0, LONG), Item(1, "What is 2+3?"), Item(2, "小明有三个苹果,又买了两个,一共几个?")]
    )
    assert index.benchmarks_in(prompt) == ({"quiz"} if found else set())


# The demonstrations are three quarters of the training split, so they hold only a part of its 32.
@pytest.mark.parametrize(
    ("file", "count"), [("benchmarks/ecqa/train.jsonl.gz", 32), ("sft/bmc_qa_sft.parquet", 25)]
)
def test_the_ecqa_questions_in_the_published_training_data_are_found(
    shared_data, data_dir, tmp_path, file, count
):
    data = shared_data / file
    summary = run(tmp_path / "rows.txt", data, "ecqa", data_dir=data_dir)
    if file.endswith(".gz"):
        prompts = pandas.read_json(data, lines=True)["problem"]
    else:
        prompts = [messages[0]["content"] for messages in pandas.read_parquet(data)["messages"]]
    test = {row["problem"] for row in read_jsonl(data_dir / "ecqa/test.jsonl")}
    copies = {number for number, prompt in enumerate(prompts, 1) if prompt in test}
    assert set(map(int, (tmp_path / "rows.txt").read_text().split())) == copies
    assert summary["in_benchmark"] == summary["by_benchmark"]["ecqa"] == count


def test_data_made_of_test_questions_stops_the_job(shared_data, data_dir, tmp_path):
    data = shared_data / "preferences/gsm8k_model_solutions.jsonl"
    with pytest.raises(UserError, match=r"\(100\.0%\) are benchmark questions"):
        run(tmp_path / "rows.txt", data, "gsm8k", data_dir=data_dir)
    assert not (tmp_path / "rows.txt").exists()


def test_clean_data_is_left_alone(data_dir, tmp_path):
    data = data_dir / "gsm8k/train.jsonl.gz"
    summary = run(tmp_path / "rows.txt", data, "gsm8k", "math", "tabmwp", "arenahard", data_dir=data_dir)
    assert (summary["rows"], summary["in_benchmark"]) == (7473, 0)


def test_the_rows_found_are_the_rows_that_training_sets_aside(bmc, tmp_path, sums):
    prompts = ["Halve 8", "double 7.", "Triple 2", "Halve 2"]
    data = write_jsonl(
        tmp_path / "pairs.jsonl", [{"prompt": p, "chosen": "a", "rejected": "b"} for p in prompts]
    )
    out = tmp_path / "rows.txt"
    shown = bmc(
        "screen", "--data", data, "--benchmark", f"{sums},hellaswag", "--max-share", 0.25, "--out", out
    ).out
    assert "1 of 4 rows" in shown and "Not checked, being lm-eval's own tasks: hellaswag" in shown
    tally = Tally()
    kept = [pair.row for pair in reading.read_pairs(SourceSettings(data=str(data), exclude=str(out)), tally)]
    assert kept == [1, 3, 4] and tally.summary()["dropped"] == {"in_benchmark": 1}
