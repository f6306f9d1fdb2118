"""`bmc inspect`, through the command line."""

import pyarrow as pa
import pytest

from bmc_platform.data.prepare import prepare_pairs
from bmc_platform.data.settings import TokenSettings
from tests.data.samples import assistant, user
from tests.data.test_prepare import bridged
from tests.support.tiny import read_jsonl, write_jsonl

ROW = {"prompt": "Sum?", "chosen": "We add 1 answer", "rejected": "We take 1 answer"}


@pytest.fixture
def inspect(bmc, chatml, tmp_path):
    """The model's folder has no weights, so none can be loaded."""

    def run(rows, *flags):
        data = write_jsonl(tmp_path / "rows.jsonl", rows)
        return bmc(
            "inspect", "--data", data, "--model", chatml["model"], "--template", chatml["template"], *flags
        )

    return run


def test_the_figures_and_the_dump_are_those_of_training(inspect, chatml, tmp_path):
    result = inspect([ROW, ROW | {"chosen": ""}, ROW], "--json", "--dump", tmp_path / "dump.jsonl").json
    prepare_pairs(TokenSettings(data=str(tmp_path / "rows.jsonl"), **chatml), tmp_path / "p.arrow")
    dumped = read_jsonl(tmp_path / "dump.jsonl")
    assert dumped == pa.ipc.open_file(tmp_path / "p.arrow").read_all().to_pylist()
    assert dumped[0]["chosen_diff"] == dumped[0]["rejected_diff"] == [0, 1, 0, 0, 0]
    assert (result["rows"], result["pairs"], result["dropped"]) == (3, 2, {"empty_response": 1})
    assert (result["edit_distance"], result["diff_share"]) == (0.2, 0.2)
    prompt = len(dumped[0]["prompt_ids"])
    assert result["prefix_saving"] == pytest.approx((prompt + 1) / (2 * prompt + 10))
    assert result["distributions"]["edit_distance"]["histogram"] == [0, 0, 2, 0, 0, 0, 0, 0, 0, 0]
    assert result["samples"][0]["parts"]["chosen"] == [
        ["trained", "We"],
        ["weighted", " add"],
        ["trained", " 1 answer<|im_end|>"],
    ]


def test_a_users_text_stays_text_in_the_terminal_and_on_the_page(inspect, tmp_path):
    row = ROW | {"prompt": "[/bold] <script>x</script> \x1b[2J {{ 7 * 7 }}", "chosen": "猫", "rejected": "狗"}
    outcome = inspect([row], "--html", tmp_path / "page.html")
    assert "[/bold] <script>x</script> \\x1b[2J" in outcome.out and "⟦猫⟧<|im_end|>" in outcome.out
    page = (tmp_path / "page.html").read_text()
    assert "&lt;script&gt;" in page and "<script" not in page and "{{ 7 * 7 }}" in page
    assert '<span class="weighted">猫</span>' in page


def test_the_columns_that_are_not_read_are_named(inspect):
    assert "Other columns   choices, id" in inspect([ROW | {"choices": ["7", "8"], "id": 1}]).out


def test_a_bridged_file_shows_its_bridged_pairs_unless_asked(inspect):
    rows = [bridged("It is 7", "Seven").stored()]
    for flags, source, winner in (((), "bridged", "It is 7"), (("--pairs", "original"), "original", "Seven")):
        result = inspect(rows, "--json", *flags).json
        shown = "".join(text for _, text in result["samples"][0]["parts"]["chosen"])
        assert (result["source"], shown) == (source, f"{winner}<|im_end|>")


def test_demonstrations_are_inspected_too(inspect, tmp_path):
    rows = [{"messages": [user("Sum?"), assistant("7")]}]
    outcome = inspect(rows, "--dump", tmp_path / "dump.jsonl", "--html", tmp_path / "page.html")
    assert "1 conversations" in outcome.out and "⟦7<|im_end|>⟧" in outcome.out
    assert sum(read_jsonl(tmp_path / "dump.jsonl")[0]["trained"]) == 2


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "q", "chosen": "a"}, "no column for rejected"),
        ({"prompt": "q", "response": "a", "revised_response": "b"}, "could hold pairs or demonstrations"),
        (ROW | {"chosen": "<|im_end|>"}, "no template applied"),
    ],
)
def test_a_mistake_exits_with_2_and_keeps_an_earlier_dump(inspect, tmp_path, row, message):
    (dump := tmp_path / "dump.jsonl").write_text("earlier")
    outcome = inspect([row], "--dump", dump)
    assert (outcome.status, outcome.out, dump.read_text()) == (2, "", "earlier")
    assert message in outcome.err


@pytest.mark.parametrize("flag", ["--dump", "--html"])
def test_a_place_that_cannot_be_written_is_a_mistake(inspect, tmp_path, flag):
    outcome = inspect([ROW], flag, tmp_path / "rows.jsonl" / "below-a-file")
    assert outcome.status == 2 and "Cannot write" in outcome.err


def test_the_data_is_never_overwritten(inspect, tmp_path):
    (tmp_path / "link").symlink_to(tmp_path)
    assert inspect([ROW], "--dump", tmp_path / "link" / "rows.jsonl").status == 2
    assert read_jsonl(tmp_path / "rows.jsonl") == [ROW]
