"""Users' own questions and responses, as people save them."""

import json

import pandas
import pytest

from bmc_platform.errors import UserError
from tests.evaluation.support import asked, endpoint, evaluate
from tests.support.tiny import read_jsonl, write_jsonl


def test_a_users_file_is_read_as_a_spreadsheet_saves_it(tmp_path):
    file = tmp_path / "quiz.csv"
    file.write_text("Frage,Antwort\r\nCapital of France?,Paris\r\n,4\r\n1 - 1?,0\r\n", encoding="utf-8-sig")
    with endpoint(lambda body: "It is Paris." if "France" in asked(body) else "0") as server:
        columns = {"prompt": "Frage", "answer": "Antwort"}
        result = evaluate(tmp_path / "out", file, model="m", endpoint=server.url, columns=columns)
    assert (result["score"], result["n"], sum(result["dropped"].values())) == (100, 2, 1)
    assert [row["index"] for row in read_jsonl(tmp_path / "out/quiz/items.jsonl")] == [0, 2]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"index": 0, "response": "a"}\n{"index": 0, "response": "b"}', "Row 2 .* comes twice"),
        ('{"index": 100, "response": "a"}', r"no item of sums \(0 to 99\)"),
        ('{"index": -1, "response": "a"}', "no item of sums"),
        ('{"index": true, "response": "a"}', "whole number"),
        ('{"index": 0, "output": "a"}', "has no 'response'"),
        ('{"index": 0, "response": null}', "are null"),
        ('{"index": 0, "response": "a"}\n{"index": 1, "resp', "line 2 .* not valid JSON"),
        ('{"index": 0, "response": ["a", "b"]}', "one text"),
        ('{"index": 0.5, "response": "a"}', "whole number"),
        ('{"index": 0, "prompt": "Double 7", "response": "14"}', "its question is item 7"),
        ("\n".join(f'{{"index": {n + 1}, "response": "{2 * n}"}}' for n in range(9)), "counts from 1"),
        ("\n", "no response to any item"),
    ],
)
def test_a_bad_file_of_responses_is_refused(tmp_path, sums, content, message):
    (tmp_path / "responses.jsonl").write_text(content)
    with pytest.raises(UserError, match=message):
        evaluate(tmp_path / "out", sums, responses=tmp_path / "responses.jsonl")
    assert not (tmp_path / "out").exists()


SAVERS = {
    "lines.jsonl.gz": lambda table, path: table.to_json(path, orient="records", lines=True),
    "array.json": lambda table, path: table.to_json(path, orient="records", indent=2),
    "columns.json": lambda table, path: table.to_json(path),
    "floats.jsonl": lambda table, path: table.astype({"index": float}).to_json(
        path, orient="records", lines=True
    ),
    "excel.csv": lambda table, path: table.rename(columns=str.title).to_csv(
        path, sep=";", encoding="utf-8-sig"
    ),
    "table.parquet": lambda table, path: table.to_parquet(path),
}


@pytest.mark.parametrize("name", SAVERS)
def test_responses_score_the_same_however_they_were_saved(tmp_path, sums, name):
    responses = ['Say "4";\nthe answer is 4.', "0", "It is 3.", ""]
    SAVERS[name](pandas.DataFrame({"index": [2, 0, 1, 9], "response": responses}), tmp_path / name)
    result = evaluate(tmp_path / "out", sums, responses=tmp_path / name)
    assert (result["score"], result["n"], result["total"], result["unparsed"]) == (50, 4, 100, 1)


def test_a_file_that_lacks_only_the_first_item_is_scored(tmp_path, sums):
    file = write_jsonl(tmp_path / "r.jsonl", [{"index": n, "response": 2 * n} for n in range(1, 100)])
    result = evaluate(tmp_path / "out", sums, responses=file)
    assert (result["score"], result["n"], result["limit"]) == (100, 99, 99)


def test_a_row_that_is_set_aside_keeps_its_index(tmp_path):
    rows = [
        {"question": f"Say {gold}", "answer": gold} for gold in ("Rome", "", "Oslo", "Bern", "word " * 30)
    ]
    file = write_jsonl(
        tmp_path / "r.jsonl", [{"index": n, "response": row["answer"]} for n, row in enumerate(rows)]
    )
    result = evaluate(tmp_path / "out", write_jsonl(tmp_path / "quiz.jsonl", rows), responses=file)
    assert (result["score"], result["n"], sum(result["dropped"].values())) == (100, 3, 2)


PLANETS = ["Venus", "Mars", "Earth"]


@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
@pytest.mark.parametrize(
    ("options", "golds"),
    [
        ({"choices": PLANETS}, [0, 1]),
        ({"options": ["A) Venus", "B) Mars", "C) Earth"]}, ["A", "B"]),
        (dict(zip("ABC", PLANETS, strict=True)), ["a", "b"]),
        (dict(zip(["Option A", "Option B", "Option C"], PLANETS, strict=True)), ["Venus", "Mars"]),
    ],
)
def test_options_in_columns_of_their_own_are_shown_to_the_model(tmp_path, suffix, options, golds):
    rows = [{"question": "Which is red?", **options, "answer": gold} for gold in golds]
    file = tmp_path / f"quiz.{suffix}"
    pandas.DataFrame(rows).to_csv(file, index=False) if suffix == "csv" else write_jsonl(file, rows)
    with endpoint(lambda body: "It is **Mars**.") as server:
        evaluate(tmp_path / "out", file, model="m", endpoint=server.url)
    assert asked(server.requests[0]) == "Which is red?\nA. Venus\nB. Mars\nC. Earth"
    assert [row["verdict"] for row in read_jsonl(tmp_path / "out/quiz/items.jsonl")] == ["wrong", "correct"]


def test_numbered_answers_that_may_count_from_one_are_refused(tmp_path):
    file = tmp_path / "quiz.json"
    file.write_text(json.dumps([{"question": "Which is red?", "choices": PLANETS, "answer": 2}]))
    with endpoint() as server, pytest.raises(UserError, match="letter or text"):
        evaluate(tmp_path / "out", file, model="m", endpoint=server.url)


def test_columns_called_a_and_b_need_not_be_options(tmp_path):
    rows = [{"question": f"{a} + 5?", "a": a, "b": 5, "answer": a + 5} for a in range(4)]
    file = write_jsonl(tmp_path / "r.jsonl", [{"index": 0, "response": "5"}])
    evaluate(tmp_path / "out", write_jsonl(tmp_path / "quiz.jsonl", rows), responses=file)
    assert read_jsonl(tmp_path / "out/quiz/items.jsonl")[0]["prompt"] == "0 + 5?"
