"""What every stage's command promises: one message for a mistake, and no harm to earlier output."""

import json
from pathlib import Path

import pytest

import bmc_platform
from bmc_platform import storage
from bmc_platform.cli import reference
from bmc_platform.cli.commands import COMMANDS
from bmc_platform.scoring.settings import EvalSettings

SCORE = ("eval", "--benchmark", "sums.jsonl", "--responses", "good.jsonl", "--out", "out")


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_has_help(bmc, name):
    result = bmc(name, "--help")
    assert (result.status, result.err) == (0, "")
    assert f"usage: bmc {name}" in result.out and "None" not in result.out.split()


def test_the_reference_page_is_current():
    assert (Path(__file__).parents[2] / "docs" / "settings.md").read_text() == reference.page(), (
        "run `make docs`"
    )


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("trian", "Did you mean 'train'"),
        ("run quikstart", "Did you mean 'quickstart'"),
        ("train --data sums.jsonl --model MODEL", "--out is required"),
        (
            "train --data sums.jsonl --model MODEL --out o --betta 1",
            "Unknown flag --betta. Did you mean '--beta'",
        ),
        ("train --data sums.jsonl --model MODEL --out o --bet 1", "Unknown flag --bet."),
        ("train --data sums.jsonl --model MODEL --out o stray", "Unexpected argument 'stray'"),
        ("train --data sums.jsonl --model MODEL --out o --beta x", "Bad value for --beta"),
        ("train --data sums.jsonl --model MODEL --out o --lr nan", "Bad value for --lr"),
        ("train --data sums.jsonl --model MODEL --out o --lr", "expected one argument"),
        ("train --data absent.jsonl --model MODEL --out o", "absent.jsonl"),
        ("train --data sums.jsonl --model ./absent --out o", "No model at ./absent"),
        ("train --data sums.jsonl --model MODEL --out o --method dpo", "question"),
        ("train --data sums.jsonl --model MODEL --out good.jsonl", "is a file"),
        ("train --data sums.jsonl --model MODEL --out good.jsonl/o", "Cannot write"),
        ("train --data sums.jsonl --model MODEL --out .", "already holds something else"),
        ("bridge --data sums.jsonl --editor MODEL --out sums.jsonl", "already holds something else"),
        ("bridge --data sums.jsonl --editor e --endpoint http://u:hunter2@localhost --out o", "credentials"),
        ("run quickstart model=MODEL --out .", "something other than a job"),
    ],
)
def test_a_mistake_exits_with_2_and_one_message_and_harms_nothing(bmc, answers, tiny_model, words, message):
    before = contents(answers)
    result = bmc(*(word.replace("MODEL", str(tiny_model)) for word in words.split()))
    assert (result.status, result.out) == (2, "")
    assert message in result.err and result.err.count("\n") == 1 and "hunter2" not in result.err
    assert {
        path: data for path, data in contents(answers).items() if not path.name.endswith(".lock")
    } == before


def test_a_finished_output_is_reused_and_never_overwritten(bmc, answers):
    first = bmc(*SCORE, "--json").json
    assert first["results"]["sums"]["score"] == 75
    stored = contents("out")

    Path("good.jsonl").rename("moved.jsonl")
    again = bmc(*SCORE, "--responses", "moved.jsonl", "--concurrency", 3, "--json")
    assert again.json == first and "already holds this result" in again.err

    changed = bmc(*SCORE, "--responses", "moved.jsonl", "--limit", 2)
    assert changed.status == 2 and "limit was None, now 2" in changed.err
    other_input = bmc(*SCORE, "--responses", "poor.jsonl")
    assert other_input.status == 2 and "the content of responses" in other_input.err
    assert contents("out") == stored


def test_a_corrected_command_can_use_the_same_output(bmc, answers):
    Path("broken.jsonl").write_text("{")
    assert bmc(*SCORE, "--responses", "broken.jsonl").status == 2
    assert bmc(*SCORE).status == 0


def test_a_manifest_from_a_later_release_is_refused(bmc, answers):
    bmc(*SCORE)
    manifest = Path("out/manifest.json")
    manifest.write_text(json.dumps({**json.loads(manifest.read_text()), "format": 2, "new": 1}))
    assert "Upgrade bmc-platform" in bmc(*SCORE).err


def test_a_format_1_manifest_opens(tmp_path):
    stored = {"format": 1, "kind": "train", "key": "k", "digest": "d", "created": "2027-01-01T00:00:00+00:00"}
    stored |= {
        "settings": {"beta": 0.1},
        "inputs": {"data": "x"},
        "summary": {},
        "code": "c",
        "mlflow_run_id": "r",
    }
    (tmp_path / "manifest.json").write_text(json.dumps(stored))
    assert vars(storage.read_manifest(str(tmp_path))) == stored


def test_python_runs_the_same_stage(bmc, answers):
    manifest = bmc_platform.run_stage(
        "eval", EvalSettings(benchmark=["sums.jsonl"], responses="good.jsonl"), "out"
    )
    assert manifest.summary["results"]["sums"]["score"] == 75
    assert "already holds this result" in bmc(*SCORE).err
