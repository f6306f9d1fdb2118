"""What each stage makes of its answers."""

import pytest
from rich.console import Console

from bmc_platform.bridging import pairs, stage, summary, weigh
from bmc_platform.bridging.settings import BridgeSettings, PairsSettings, WeighSettings
from bmc_platform.bridging.sheet import Outcome
from bmc_platform.bridging.watch import Watch
from bmc_platform.data.prepare import prepare_pairs
from bmc_platform.data.settings import TokenSettings
from bmc_platform.errors import StageError, UserError
from bmc_platform.generation.requests import Completion
from tests.bridging.server import serving
from tests.bridging.support import command, replayed, text
from tests.support import tiny

WINNER, LOSER = "Two and two make 4.", "If you add two to two, the answer is 5."
EDIT = LOSER.replace("5", "4")
ROW = {"prompt": "What is [bold]2 + 2[/x]?", "chosen": WINNER, "rejected": LOSER, "answer": "4"}


def bridge(folder, answers, rows=None, **values):
    folder.mkdir(exist_ok=True)
    data = tiny.write_jsonl(folder / "in.jsonl", rows or [ROW] * len(answers))
    return replayed(stage.run, BridgeSettings(data=str(data), editor="e", **values), folder, answers)


def shown(renderable):
    console = Console(width=200, record=True)
    console.print(renderable)
    return console.export_text()


def test_only_an_accepted_edit_replaces_the_winner(tmp_path, tiny_model):
    answers = [EDIT, "NO CHANGE", LOSER.replace("5", "6"), Completion(4, EDIT, cut_off=True), WINNER, EDIT]
    result, rows = bridge(tmp_path, answers)
    assert [(row["row"], row["status"], text(row, "chosen")) for row in rows] == [
        (1, "accepted", EDIT),
        (3, "wrong_answer", WINNER),
        (4, "cut_off", WINNER),
        (5, "copied", WINNER),
        (6, "accepted", EDIT),
    ]
    sides = ("rejected", "original_chosen", "original_rejected")
    assert {tuple(text(row, side) for side in sides) for row in rows} == {(LOSER, WINNER, LOSER)}
    assert result["statuses"] == {"accepted": 2, "no_change": 1, "wrong_answer": 1, "cut_off": 1, "copied": 1}
    assert result["dropped_rows"] == {"no_change": [2]}
    # The loser has 12 words and marks. The winner shares two in order, and the edit all but one.
    assert result["edit_distance_before"] == pytest.approx(10 / 12)
    assert result["edit_distance_after"] == pytest.approx((3 * 10 + 2 * 1) / 12 / 5)
    page = shown(summary.describe_bridge(result))
    assert ROW["prompt"] in page and "[- 5-]{+ 4+}" in page and "left out: the editor says" in page

    training = TokenSettings(data=str(tmp_path / "out.jsonl"), model=str(tiny_model))
    for source in ("original", "bridged"):
        assert prepare_pairs(training, tmp_path / "pairs.arrow", source=source)["pairs"] == 5


def test_the_terminal_shows_a_long_edit_around_its_change(tmp_path):
    steps = " ".join(f"Step {number} is done." for number in range(100))
    result, _ = bridge(tmp_path, [f"{steps} {EDIT}"], rows=[ROW | {"rejected": f"{steps} {LOSER}"}])
    page = shown(summary.describe_bridge(result))
    assert "Step 1 is" in page and "Step 50" not in page and "[- 5-]{+ 4+}" in page


def test_degrading_edits_the_winner_into_a_wrong_loser(tmp_path):
    answers = ["Two and two make 3.", "Two plus two make 4.", "NO CHANGE"]
    _, rows = bridge(tmp_path, answers, variant="degrade-guided")
    assert [(row["status"], text(row, "chosen"), text(row, "rejected")) for row in rows] == [
        ("accepted", WINNER, answers[0]),
        ("still_right", WINNER, LOSER),
        ("unchanged", WINNER, LOSER),
    ]


def test_a_proportion_is_exact_seeded_and_nested(tmp_path):
    def bridged(proportion, seed):
        _, rows = bridge(tmp_path / f"{proportion}-{seed}", [EDIT] * 40, proportion=proportion, seed=seed)
        assert len(rows) == 40
        assert all(text(row, "chosen") == WINNER for row in rows if row["status"] == "not_selected")
        return {row["row"] for row in rows if row["status"] == "accepted"}

    none, fifth, half, other_half = bridged(0, 0), bridged(0.2, 0), bridged(0.5, 0), bridged(0.5, 1)
    assert [len(rows) for rows in (none, fifth, half, other_half)] == [0, 8, 20, 20]
    assert fifth < half != other_half


def test_bridging_again_starts_from_the_originals(tmp_path):
    _, once = bridge(tmp_path / "once", [EDIT])
    _, twice = bridge(tmp_path / "twice", [EDIT], rows=once)
    assert twice == once


def test_a_tool_call_is_not_edited(tmp_path):
    call = {"type": "function", "function": {"name": "add", "arguments": {"a": 2}}}
    calling = ROW | {"chosen": [{"role": "assistant", "content": "", "tool_calls": [call]}]}
    _, (row,) = bridge(tmp_path, [EDIT], rows=[calling])
    assert row["status"] == "not_text" and row["chosen"][0]["tool_calls"] == [call]


@pytest.mark.parametrize(
    ("answer", "message"),
    [(LOSER, r"0 of 4 answers.*4 unchanged"), ("NO CHANGE", "No row is left.*4 no_change")],
)
def test_nothing_is_written_when_nothing_is_usable(tmp_path, answer, message):
    with pytest.raises(StageError, match=message):
        bridge(tmp_path, [answer] * 4)
    assert not (tmp_path / "out.jsonl").exists()


def answers_until_stopped(statuses, total=60_000):
    watch = Watch(total, BridgeSettings(data="x", editor="y"))
    for row, status in enumerate(statuses, 1):
        watch.count(row, Outcome(status))
        try:
            watch.check()
        except StageError:
            return row
    return None


def test_a_long_run_stops_early_only_when_the_case_is_clear():
    assert answers_until_stopped(["comment"] * 1000) == 100
    assert answers_until_stopped(["failed"] * 1000) == 32
    assert answers_until_stopped(["refusal"] * 40 + ["accepted", "copied", "copied"] * 1000) is None
    assert answers_until_stopped((["no_change"] * 9 + ["accepted"]) * 100) is None
    assert answers_until_stopped(["accepted"] * 1960 + ["failed"] * 40, total=2000) is None
    assert answers_until_stopped(["accepted", "failed"] * 50, total=100) == 12


def test_own_answers_become_losers_only_if_whole_and_wrong(tmp_path):
    solution = "Two and two make four.\n#### 4"
    data = tiny.write_jsonl(tmp_path / "in.jsonl", [{"question": "What is 2 + 2?", "answer": solution}] * 4)
    answers = [EDIT, LOSER, Completion(3, LOSER, cut_off=True), ""]
    settings = PairsSettings(data=str(data), model="m")
    result, (row,) = replayed(pairs.run, settings, tmp_path, answers)
    assert (row["row"], text(row, "chosen"), text(row, "rejected"), row["answer"]) == (
        2,
        solution,
        LOSER,
        "4",
    )
    assert result["dropped_rows"] == {"already_right": [1], "cut_off": [3], "empty": [4]}
    assert "4 read, 1 written" in shown(summary.describe_pairs(result))
    _, rows = replayed(pairs.run, settings.model_copy(update={"keep_correct": True}), tmp_path, answers)
    assert [text(row, "rejected") for row in rows] == [EDIT, LOSER]


def test_a_loser_has_no_reasoning_where_its_winner_has_none(tmp_path):
    data = tiny.write_jsonl(tmp_path / "in.jsonl", [{"question": "What is 2 + 2?", "answer": "#### 4"}])
    answer = f"Perhaps 4, or not.\n</think>\n\n{LOSER}"
    _, (row,) = replayed(pairs.run, PairsSettings(data=str(data), model="m"), tmp_path, [answer])
    assert text(row, "rejected") == LOSER


@pytest.mark.parametrize("name", ["out.parquet", "out.jsonl.gz", "out.csv"])
def test_an_output_named_as_another_format_is_refused_before_any_request(bmc, pairs_file, tmp_path, name):
    with serving() as server:
        result = bmc(*command(pairs_file, server.url, tmp_path / name))
    assert result.status == 2 and "End --out in .jsonl" in result.err and not server.calls


def test_a_continuation_starts_at_a_word():
    assert pairs.start_of("Two and two make 4.", 0.5) == "Two and two"
    assert pairs.start_of("二加二等于四", 0.5) == "二加二"


def test_marks_become_spans_that_training_reads(tmp_path, tiny_model):
    data = tiny.write_jsonl(tmp_path / "in.jsonl", [ROW] * 2)
    marks = (
        '<think>WORSE 1: If</think>\n- **BETTER 4:** "make 4"\nWORSE 5: 5\nWORSE 2: to\nWORSE 3: not there'
    )
    result, rows = replayed(
        weigh.run, WeighSettings(data=str(data), editor="e"), tmp_path, [marks, "Both are fine."]
    )

    def spans(row, side):
        return [(text(row, side)[s["start"] : s["end"]], s["weight"]) for s in row[f"{side}_spans"]]

    assert [spans(rows[0], side) for side in ("chosen", "rejected")] == [
        [("make 4", 0.8)],
        [("5", 1), ("to", 0.4)],
    ]
    assert (rows[1]["status"], spans(rows[1], "chosen")) == ("no_spans", [])
    assert "no_spans" in shown(summary.describe_weigh(result))
    training = TokenSettings(data=str(tmp_path / "out.jsonl"), model=str(tiny_model))
    assert prepare_pairs(training, tmp_path / "pairs.arrow", source="weighted")["pairs"] == 2


def test_a_dry_run_counts_and_prices_without_the_endpoint(bmc, pairs_file, tmp_path):
    arguments = ["bridge", "--data", pairs_file, "--editor", "e", "--endpoint", "http://127.0.0.1:9/v1"]
    arguments += ["--out", tmp_path / "out.jsonl", "--dry-run", "--input-price", 2, "--output-price", 10]
    whole, half = (bmc(*arguments, "--proportion", share, "--json").json for share in (1, 0.5))
    assert (whole["rows"], whole["requests"], half["requests"]) == (24, 24, 12)
    assert (whole["statuses"], half["statuses"]) == ({}, {"not_selected": 12})
    assert whole["cost"] == pytest.approx(
        (2 * whole["prompt_tokens"] + 10 * whole["completion_tokens"]) / 1e6
    )
    assert half["prompt_tokens"] == pytest.approx(whole["prompt_tokens"] / 2, rel=0.1)
    assert "24 to ask about" in bmc(*arguments).out
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (
            {"endpoint": "http://localhost/v1", "template": "instruction"},
            "template is for a model that we run",
        ),
        ({"endpoint": "http://localhost/v1", "gpus": 2}, "gpus is for a model that we run"),
        ({"endpoint": "http://localhost/v1", "loser": "continued"}, "cannot continue"),
        ({"requests_per_minute": 60}, "is for an endpoint"),
        ({"input_price": 1}, "needs both"),
        ({"prefix_share": 0.3}, "is for loser=continued"),
    ],
)
def test_an_option_with_no_effect_is_refused(values, message):
    with pytest.raises(UserError, match=message):
        PairsSettings.parse({"data": "x", "model": "m", **values})
