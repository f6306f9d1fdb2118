import math
import re
from html import unescape
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bmc_platform.errors import UserError
from bmc_platform.reports import charts, page
from bmc_platform.reports.settings import ReportSettings
from tests.reports import stored
from tests.support.tiny import read_jsonl, write_jsonl


def sections(*runs, **settings):
    path = page.run(ReportSettings.parse({"runs": [str(run) for run in runs], **settings}))["path"]
    return dict(re.findall(r'<section id="(.*?)">(.*?)</section>', Path(path).read_text(), re.DOTALL))


def words(html):
    return " ".join(unescape(re.sub(r"<.*?>", " ", html)).split())


def absent(found):
    return {name for name, html in found.items() if 'class="absent"' in html}


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return sections(stored.whole_job(tmp_path_factory.mktemp("job")))


def test_a_job_with_everything_fills_every_section(whole):
    assert len(whole) == 10 and not absent(whole)
    assert re.search(r"gsm8k: .*dpo-bmc, .* scored above dpo by more than noise", words(whole["scores"]))
    assert "0.80 → 0.25" in words(whole["bridging"])
    assert "It is <del>six</del> <ins>two</ins>." in whole["bridging"]
    assert "dpo 0.54 72.2% 0.1 90 pairs, β = 0.1" in words(whole["held-out"])
    assert "Gold answer: gold" in words(whole["answers"])
    assert "dpo-bmc 2/2 0.40 2.5" in words(whole["splits"])
    assert re.findall(r"<title>(\d\.5)</title>", whole["sweeps"]) == ["1.5", "2.5", "3.5"]


def test_span_confidence_separates_first_tokens_from_later_ones(whole):
    assert "Winners 6.00 2.00 2.00" in words(whole["spans"])


def test_a_tokens_reward_is_beta_times_its_log_ratio(whole):
    rewards = re.findall(r'class="token .*? title="(.*?)"', whole["heat-map"])
    assert [float(reward) for reward in rewards[:5]] == pytest.approx([0, 0.1, 0.4, -0.1, 0])


def test_heat_maps_set_models_side_by_side_and_leave_none_out(tmp_path):
    prompts = {"a": "PQRST", "b": "QRST", "c": "XY"}
    models = [stored.training(tmp_path / n, prompts=prompts[n], lr=n) for n in prompts]
    maps = [words(html) for html in sections(*models)["heat-map"].split("<details")[1:]]
    shown = [(re.search(r"(\w) two", text)[1], re.findall(r"(\w) a held-out", text)) for text in maps]
    assert shown == [("Q", ["a", "b"]), ("R", ["a", "b"]), ("S", ["a", "b"]), ("X", ["c"])]


@pytest.mark.parametrize(("wins", "verdict"), [(80, "beat"), (55, "does not differ from"), (20, "lost to")])
def test_a_head_to_head_gets_a_verdict_and_shows_both_answers(tmp_path, wins, verdict):
    found = sections(stored.head_to_head(tmp_path / "duel", [float(n < wins) for n in range(100)]))
    assert f"new {verdict} old by more than noise" in words(found["scores"])
    assert "old judged against What the old one said." in words(found["answers"])


def test_answers_that_a_judge_told_apart_come_first(tmp_path):
    scores = {"a": [0.01, 0.9, 0.2], "b": [0.02, 0.8, 0.7]}
    found = words(sections(*(stored.evaluation(tmp_path / name, scores[name]) for name in scores))["answers"])
    assert "on 1 of 3 items" in found and re.findall(r"Item (\d)", found) == ["2", "0", "1"]


def test_the_page_shows_no_local_path(tmp_path):
    model = stored.training(tmp_path / "model", data=stored.bridged(tmp_path / "bridged.jsonl"))
    scores = stored.evaluation(tmp_path / "scores", [1, 0], model=model, files=[str(tmp_path / "own.jsonl")])
    page = "".join(sections(scores).values())
    assert "own.jsonl" in page and str(tmp_path) not in page


def test_a_single_run_says_what_to_run_for_the_rest(tmp_path):
    data = stored.bridged(tmp_path / "bridged.jsonl")
    model = stored.training(tmp_path / "model", data=data)
    scores = stored.evaluation(tmp_path / "scores", [1, 0], model=model)

    assert absent(sections(scores)) == {"splits", "sweeps"}
    assert absent(sections(model)) == {"scores", "answers", "splits", "sweeps"}
    found = sections(data)
    assert set(found) - absent(found) == {"bridging", "stages"}
    assert all("Run " in words(found[name]) for name in absent(found))
    assert (scores / "report.html").exists() and (tmp_path / "bridged.jsonl.report.html").exists()


def test_a_run_that_diverged_or_has_no_reference_is_still_reported(tmp_path):
    model = stored.training(tmp_path / "model", "simpo", text="half a pair \ud83d")
    write_jsonl(model / "metrics.jsonl", [{"step": 1, "loss": 0.7}, {"step": 2, "loss": math.nan}])
    (pair,) = read_jsonl(model / "tokens.jsonl")
    write_jsonl(
        model / "tokens.jsonl",
        [pair | {side: pair[side] | {"ref_logp": None} for side in ("chosen", "rejected")}],
    )
    found = sections(model)
    assert "heat-map" in absent(found) and "nan" not in found["curves"]


def test_a_long_run_does_not_swell_the_page(tmp_path):
    assert len(sections(stored.training(tmp_path / "model", steps=5000))["curves"]) < 15_000


def test_the_page_never_replaces_a_runs_files(tmp_path):
    model = stored.training(tmp_path / "model")
    with pytest.raises(UserError, match=r"ends in \.html"):
        sections(model, out=str(model / "metrics.jsonl"))


@given(st.lists(st.floats(-1e12, 1e12), min_size=1, max_size=5))
def test_an_axis_covers_its_values_with_a_few_distinct_ticks(values):
    axis = charts.axis(values, 0, 100)
    assert all(0 <= axis.place(value) <= 100 for value in values)
    assert 2 <= len({label for _, label in axis.ticks}) == len(axis.ticks) <= 8
