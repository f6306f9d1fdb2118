import csv
import json
import subprocess
import sys

import pytest
from rich.console import Console
from scipy import stats

from bmc_platform.errors import UserError
from bmc_platform.reports import compare, summary
from bmc_platform.reports.settings import CompareSettings
from tests.reports import stored
from tests.reports.stored import coin_flips, evaluation, training
from tests.support.tiny import write_jsonl


def table(*runs, **settings):
    return compare.run(CompareSettings.parse({"runs": [str(run) for run in runs], **settings}))


def cells(found, column="gsm8k"):
    return {row["model"]: row["results"].get(column) for row in found["rows"]}


def test_real_evaluations_are_paired_item_by_item(bmc, tmp_path):
    """Twelve more right answers of 200 lie within either interval, yet the pairing shows the gain."""
    questions = write_jsonl(
        tmp_path / "sums.jsonl", [{"question": f"{n} + 1?", "answer": n + 1} for n in range(200)]
    )
    for name, right in (("before", 100), ("after", 112)):
        answers = [{"index": n, "response": f"The answer is {n + (n < right)}."} for n in range(200)]
        responses = write_jsonl(tmp_path / f"{name}.jsonl", answers)
        done = bmc("eval", "--benchmark", questions, "--responses", responses, "--out", tmp_path / name)
        assert done.status == 0, done.err

    found = cells(bmc("compare", tmp_path / "before", tmp_path / "after", "--json").json, "sums")

    assert found["before"]["interval"][1] > found["after"]["score"] == pytest.approx(56)
    difference = found["after"]["difference"]
    assert difference["significant"] and difference["points"] == pytest.approx(6)
    assert difference["interval"] == pytest.approx(stats.binom.ppf([0.025, 0.975], 200, 0.06) / 2, abs=0.6)
    assert "+6.0" in bmc("compare", tmp_path / "before", tmp_path / "after").out


def test_noise_is_not_a_gain(tmp_path):
    runs = [evaluation(tmp_path / name, coin_flips(200, 0.5, name)) for name in ("a", "b")]
    difference = cells(table(*runs))["b"]["difference"]
    assert difference["interval"][0] < 0 < difference["interval"][1]
    assert difference["significant"] is False


def test_runs_that_differ_only_in_seed_share_a_row(tmp_path):
    runs = []
    for name, settings in {
        "dpo-seed1": {"seed": 1},
        "dpo-seed2": {"seed": 2, "workers": 2},
        "faster": {"seed": 3, "lr": 1e-3},
    }.items():
        model = training(tmp_path / name, **settings)
        runs.append(evaluation(tmp_path / f"{name}-score", coin_flips(50, 0.5, name), model=model))
    found = cells(table(*runs))
    assert {name: len(cell["seed_scores"]) for name, cell in found.items()} == {"dpo": 2, "faster": 1}


def test_a_repeat_with_the_same_seed_is_not_another_seed(tmp_path):
    runs = [evaluation(tmp_path / name, [1, 0, 1], model="org/model") for name in ("monday", "friday")]
    assert list(cells(table(*runs, runs[0]))) == ["monday", "friday"]


def test_one_model_on_two_benchmarks_is_one_row(tmp_path):
    runs = [
        evaluation(tmp_path / name, [1, 0], benchmark=name, model="org/model@abc")
        for name in ("qasc", "ecqa")
    ]
    (row,) = table(*runs)["rows"]
    assert (row["model"], list(row["results"])) == ("model", ["qasc", "ecqa"])


def test_a_model_that_was_retrained_since_is_not_taken_for_the_one_scored(tmp_path):
    models = [training(tmp_path / f"m{seed}", seed=seed, lr=seed) for seed in (1, 2)]
    runs = [evaluation(tmp_path / f"e{model.name}", [1, 0], model=model) for model in models]
    stored.finish(
        models[1], "train", {"method": "dpo", "beta": 0.1, "model": "org/start", "seed": 2, "lr": 1}, {}
    )
    assert list(cells(table(*runs))) == ["m1", "m2"]


def test_one_lucky_seed_is_not_a_gain(tmp_path):
    job = stored.Job(tmp_path)
    for seed, right in ((1, 500), (2, 510), (3, 700)):
        job.train_and_score({"method": "dpo", "seed": seed}, [n < 500 for n in range(1000)])
        job.train_and_score({"method": "dpo-bmc", "seed": seed}, [n < right for n in range(1000)])
    difference = cells(table(job.finish("dpo")))["dpo-bmc"]["difference"]
    over_seeds = stats.ttest_rel([50, 51, 70], [50, 50, 50]).confidence_interval()
    assert difference["points"] == pytest.approx(7)
    assert difference["interval"] == pytest.approx(list(over_seeds), abs=0.1)
    assert difference["significant"] is False


def test_more_seeds_do_not_count_as_more_items(tmp_path):
    job = stored.Job(tmp_path / "job")
    scores = coin_flips(100, 0.5, 0)
    for seed in (1, 2, 3):
        job.train_and_score({"method": "dpo", "seed": seed}, scores)
    found = cells(table(job.finish(), evaluation(tmp_path / "once", scores)))
    assert found["dpo"]["interval"] == pytest.approx(found["once"]["interval"])


@pytest.mark.parametrize(
    "other",
    [
        {"judge": "other"},
        {"protocol": {"data_sha256": "f" * 64}},
        {"protocol": {"data_sha256": f"{3:064}", "shots": 5}},
    ],
)
def test_unlike_measurements_never_share_a_column(tmp_path, other):
    found = table(evaluation(tmp_path / "a", [1, 0, 1]), evaluation(tmp_path / "b", [1, 1, 1], result=other))
    assert len({column["name"] for column in found["columns"]}) == 2
    assert [cell["difference"] for row in found["rows"] for cell in row["results"].values()] == [None, None]
    assert "gsm8k has 2 columns" in found["notes"][0]


def test_length_control_is_shown_and_not_paired(tmp_path):
    runs = [
        evaluation(
            tmp_path / name, [value] * 40, benchmark="alpacaeval2", result={"length_controlled": controlled}
        )
        for name, value, controlled in (("a", 0.2, 31.0), ("b", 0.6, 29.5))
    ]
    found = table(*runs)
    assert cells(found, "alpacaeval2")["b"]["difference"]["significant"]
    controlled = cells(found, "alpacaeval2 LC")["b"]
    assert (controlled["score"], controlled["interval"]) == (29.5, None)
    assert controlled["difference"] == {"against": "a", "points": -1.5} | dict.fromkeys(
        ["interval", "p_value", "significant"]
    )


def test_weights_count_and_failed_items_leave_both_sides(tmp_path):
    baseline = evaluation(tmp_path / "a", [0, 0, 1, 1])
    model = evaluation(tmp_path / "b", [1, 0, 1, None], weights=[3, 1, 1, 0])
    assert cells(table(baseline, model))["b"]["difference"]["points"] == pytest.approx(80 - 100 / 3)


def test_missing_and_cut_off_answers_are_pointed_out(tmp_path):
    whole = evaluation(tmp_path / "whole", [1, 0] * 20, result={"cut_off": 1})
    flawed = evaluation(tmp_path / "flawed", [None, 0, 1, 0] * 10, result={"cut_off": 8})
    failed, cut_off = table(whole, flawed)["notes"]
    assert failed.endswith("left out: flawed 25.0%.") and cut_off.endswith("token limit: flawed 20.0%.")


def test_each_split_is_compared_with_the_baseline_on_that_split(tmp_path):
    job = stored.Job(tmp_path)
    for method in ("dpo-bmc", "dpo"):
        for split in ("1/2", "2/2"):
            job.train_and_score({"method": method, "distance_split": split}, [1, 0])
    against = {
        name: c["difference"] and c["difference"]["against"]
        for name, c in cells(table(job.finish("dpo"))).items()
    }
    assert against == {
        "dpo-bmc distance_split=1/2": "dpo distance_split=1/2",
        "dpo-bmc distance_split=2/2": "dpo distance_split=2/2",
        "dpo distance_split=1/2": None,
        "dpo distance_split=2/2": None,
    }


def test_of_two_jobs_each_is_compared_with_its_own_baseline(tmp_path):
    jobs = [stored.Job(tmp_path / name) for name in ("first", "second")]
    for job in jobs:
        data = stored.bridged(job.add("bridge", "bridge", {}))
        for method in ("dpo", "dpo-bmc"):
            job.train_and_score({"method": method}, [1, 0], data=data)
    found = cells(table(*(job.finish("dpo") for job in jobs)))
    assert found["second: dpo-bmc"]["difference"]["against"] == "second: dpo"


def test_scores_that_picked_a_winner_stay_out_of_the_table(tmp_path):
    job = stored.Job(tmp_path)
    checks = [job.train_and_score({"method": "dpo", "lr": lr}, [1, 1], ("train", "check")) for lr in (1, 2)]
    winner = tmp_path / "train,method=dpo,lr=2"
    best = job.add(
        "best", "pick", {"method": "dpo"}, dict(enumerate(checks)), summary={"winner": winner.name}
    )
    evaluation(job.add("test", "eval", {"method": "dpo"}, {"model": best}), [1, 0], model=winner)
    job.add("test", "eval", {"method": "ipo"}, status="failed")

    found = table(job.finish("ipo"))

    assert {name: cell["score"] for name, cell in cells(found).items()} == {"dpo": 50}
    assert "ipo, has no score" in found["notes"][0] and "1 of the job's stages" in found["notes"][1]


@pytest.mark.parametrize("name", ["=1+1", "+cmd", "-2", "@SUM(A1)", " =1", "[bold]a|b<i>\x1b[2J"])
def test_a_name_stays_text_in_every_format(tmp_path, name):
    runs = [evaluation(tmp_path / "a", [1, 1, 1]), evaluation(tmp_path / name, [1, 0, 0])]
    files = [tmp_path / f"table.{ending}" for ending in ("csv", "md", "json")]
    found = table(*runs, out=[str(file) for file in files])

    with files[0].open(newline="") as file:
        line = list(csv.DictReader(file))[1]
    assert line["model"] == (name if name[0] == "[" else f"'{name}")
    assert float(line["difference"]) == pytest.approx(-66.6667)

    from markdown_it import MarkdownIt

    tokens = MarkdownIt().enable("table").parse(files[1].read_text())
    assert [(part.type, part.content) for part in [t for t in tokens if t.type == "inline"][6].children] == [
        ("text", name.strip())
    ]
    assert json.loads(files[2].read_text())["rows"] == found["rows"]

    console = Console(record=True, width=80)
    console.print(summary.describe_compare(found))
    assert name.replace("\x1b", "\\x1b") in console.export_text()


def test_mistakes_name_their_cause(tmp_path):
    good = evaluation(tmp_path / "good", [1, 0])
    (tmp_path / "begun").mkdir()
    (tmp_path / "begun" / "started.json").write_text("{}")
    damaged = evaluation(tmp_path / "damaged", [1, 0])
    (damaged / "gsm8k" / "items.jsonl").write_text('{"index": ')
    for runs, settings, message in [
        ([tmp_path / "nowhere"], {}, "There is no run at"),
        ([tmp_path], {}, "has no manifest"),
        ([tmp_path / "begun"], {}, "has not finished"),
        ([damaged], {}, "items.jsonl is damaged"),
        ([evaluation(tmp_path / "newer", [1], result={"items_format": 2})], {}, "Upgrade"),
        ([training(tmp_path / "model")], {}, "bmc eval"),
        ([good], {"baseline": "goof"}, "Did you mean 'good'"),
        ([good], {"out": ["table.xlsx"]}, ".csv"),
        ([good], {"out": [str(good / "manifest.json")]}, "choose another name"),
        ([good], {"out": [str(good / "manifest.json" / "table.md")]}, "Cannot write"),
    ]:
        with pytest.raises(UserError, match=message):
            table(*runs, **settings)


def test_comparing_loads_nothing_heavy():
    code = "import sys, bmc_platform.reports.compare, bmc_platform.reports.summary; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not {"torch", "ray", "mlflow", "transformers", "pandas", "pyarrow", "scipy"} & set(loaded.split())
