"""Reading and planning jobs. Nothing here runs a stage."""

import math
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bmc_platform import UserError, plan_job
from bmc_platform.pipeline import jobs
from bmc_platform.pipeline.planning import make_plan

URL = "http://127.0.0.1:9/v1"
JOB = """
vars: {model: org/model}
stages:
  bridge: {run: bridge, data: ./pairs.jsonl, editor: org/editor}
  train: {run: train, data: "stage:bridge", model: "${model}", sweep: {method: [dpo, dpo-bmc], seed: [1, 2]}}
  score: {run: eval, model: "stage:train", benchmark: gsm8k}
"""


@pytest.fixture
def job(tmp_path, pairs_file):
    (tmp_path / "pairs.jsonl").write_bytes(pairs_file.read_bytes())
    (tmp_path / "job.yaml").write_text(JOB)
    return tmp_path / "job.yaml"


def drafts(source, *overrides):
    return {node.name: draft for node, draft in make_plan(source, overrides, None).drafts.items()}


def needs(source, *overrides):
    return {stage["name"]: stage["needs"] for stage in plan_job(source, overrides)["stages"]}


def test_a_sweep_shares_what_is_before_it_and_multiplies_what_is_after(job):
    graph = needs(job)
    assert len(graph) == 1 + 1 + 4 + 4
    assert graph["bridge"] == {"exclude": "bridge.screen"}
    assert graph["train[method=dpo,seed=2]"] == {"data": "bridge"}
    assert graph["score[method=dpo,seed=2]"] == {"model": "train[method=dpo,seed=2]"}


def test_overrides_reach_vars_settings_and_sweeps(job):
    found = drafts(job, "model=org/other", "train.lr=1e-6", "train.seed=7", "train.sweep.delta=[1, 2]")
    settings = found["train[method=dpo-bmc,delta=2]"]
    assert (settings.model, settings.lr, settings.seed, settings.delta) == ("org/other", 1e-6, 7, 2)
    assert drafts(job, "bridge.columns.prompt=q")["bridge.screen"].columns == {"prompt": "q"}


def test_values_mean_what_they_look_like(job, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "set: #1.jsonl").write_bytes((tmp_path / "pairs.jsonl").read_bytes())
    job.write_text(JOB.replace("sweep:", "max_steps: 010, sweep:").replace("seed: [1, 2]", "lr: [1e-6]"))
    assert drafts(job)["train[method=dpo,lr=1e-06]"].max_steps == 10
    for path in ("set: #1.jsonl", "*.jsonl"):
        assert drafts(job, f"bridge.data={path}")["bridge"].data == str(tmp_path / path)
    assert drafts(job, "bridge.columns.prompt=no")["bridge"].columns == {"prompt": "no"}


def test_a_dry_run_finds_a_file_that_a_stage_cannot_start_on(job, tmp_path):
    with pytest.raises(UserError, match=r"Stage 'train\[method=dpo-bmc.*bmc bridge"):
        plan_job(job, {"train.data": tmp_path / "pairs.jsonl"})
    (tmp_path / "pairs.jsonl").write_text('{"left": "a", "right": "b"}')
    with pytest.raises(UserError, match=r"Stage 'bridge'.*left"):
        plan_job(job)


def test_a_path_starts_from_where_it_was_written(job, tmp_path, monkeypatch):
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "elsewhere" / "pairs.jsonl").write_text("{}")
    monkeypatch.chdir(tmp_path / "elsewhere")
    assert drafts(job)["bridge"].data == str(tmp_path / "pairs.jsonl")
    assert drafts(job, "bridge.data=pairs.jsonl")["bridge"].data == str(
        tmp_path / "elsewhere" / "pairs.jsonl"
    )


def test_two_stages_that_sweep_one_setting_are_paired(job):
    graph = needs(job, "bridge.sweep.seed=[1, 2]")
    assert graph["train[seed=2,method=dpo]"] == {"data": "bridge[seed=2]"}
    assert sum(name.startswith("train") for name in graph) == 4


def test_a_reference_can_select_runs(job):
    graph = needs(job, "score.model=stage:train[method=dpo-bmc]")
    assert graph["score[seed=1]"] == {"model": "train[method=dpo-bmc,seed=1]"}


@given(st.lists(st.integers(1, 4), min_size=3, max_size=3))
def test_a_grid_gives_each_point_once(pairs_file, sizes):
    sweep = {
        name: list(range(1, size + 1)) for name, size in zip(("seed", "beta", "delta"), sizes, strict=True)
    }
    found = drafts({"stages": {"t": {"run": "train", "data": pairs_file, "model": "a/b", "sweep": sweep}}})
    assert len({(s.seed, s.beta, s.delta) for s in found.values()}) == len(found) == math.prod(sizes)


@given(st.text(":-[]{},&*!#?$'\"\n astgerun01", max_size=40))
def test_any_override_is_taken_or_explained(pairs_file, text):
    job = {"stages": {"t": {"run": "train", "data": pairs_file, "model": "a/b", "method": "dpo"}}}
    for key in ("t.sweep", "t.lr", "t.model", "t.run", "t.like", "baseline"):
        try:
            assert plan_job(job, [f"{key}={text}"])["stages"]
        except UserError as error:
            assert str(error).strip()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["train.betta=1"], r"Stage 'train.*Unknown setting 'betta'. Did you mean 'beta'"),
        (["trian.beta=1"], "Unknown stage 'trian'.*Did you mean 'train'"),
        (["modle=x"], "Unknown override 'modle'. Did you mean 'model'"),
        (["lr=1"], "Did you mean 'train.lr'"),
        (["train.lr"], "KEY=VALUE"),
        (["train.lr="], "has no value"),
        (["train.max_steps=yes"], "Bad value for 'max_steps'"),
        (["bridge.split=2024"], "put it in quotes"),
        (["train.method=dpo-bmd"], r"Did you mean 'dpo-bmc'\?$"),
        (["train.lr=-1"], "Bad value for 'lr'"),
        (["train.run=trian"], "Did you mean 'train'"),
        (["train.model=${modle}"], "Unknown var 'modle'"),
        (["train.data=stage:brigde"], "Did you mean 'bridge'"),
        (["train.model=stage:bridge"], "'model' must come from sft or train"),
        (["train.method=dpo-ew"], "trains on the output of weigh"),
        (["bridge.editor=stage:train"], "circle"),
        (["bridge.data=./absent.jsonl"], "absent.jsonl"),
        (["bridge.sweep.seed=[1]"], r"seed=2.*no matching run"),
        (["train.sweep.seed=[]"], "over no values"),
        ([f"train.sweep.seed={list(range(5000))}"], "more than 2,000 runs"),
        (["score.model=stage:train[method=ipo]"], "No run matches"),
        (["baseline=dop"], "Did you mean 'dpo'"),
    ],
)
def test_a_mistake_names_its_cause(job, overrides, message):
    with pytest.raises(UserError, match=message):
        plan_job(job, overrides)


BOMB = "a0: &a0 [x, x, x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(30))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (JOB.replace("stages:", "stagse:"), "Unknown setting 'stagse'. Did you mean 'stages'"),
        (JOB + "  train: {run: sft}\n", "line 7 repeats the key 'train'"),
        (JOB.replace('"${model}"', "${model}"), "line 5.*in quotes"),
        (JOB + "  best: {run: pick, from: 'stage:score'}\n", "picked on test data"),
        (JOB + "  best: {run: pick, from: 'stage:train', per: [methd]}\n", "Did you mean 'method'"),
        (JOB + "  best: {run: pick, from: 'stage:train', by: score}\n", "by val_accuracy or val_margin"),
        (JOB.replace("org/model", "'???'"), r"add model=\.\.\."),
        ("", "not a job"),
        ("a: &a [*a]", "refers to itself"),
        ("[" * 5000, "nested"),
        (BOMB, "more than 50,000 values"),
        ("#" * 10**6, "too long"),
    ],
    ids=range(12),
)
def test_a_bad_file_names_its_cause(job, text, message):
    job.write_text(text)
    with pytest.raises(UserError, match=message):
        plan_job(job)


def test_a_file_saved_on_windows_is_the_same_job(job):
    clean = plan_job(job)
    job.write_bytes(b"\xef\xbb\xbf" + JOB.replace("\n", "\r\n").encode())
    assert plan_job(job) == clean


# The effect study makes its own inputs, and is planned in its own tests.
@pytest.mark.parametrize("name", sorted(jobs.shipped_jobs().keys() - {"effect-study"}))
def test_every_shipped_job_is_valid_and_says_what_it_needs(name, pairs_file):
    text = jobs.shipped_jobs()[name].read_text()
    values = {
        "data": pairs_file,
        "model": "a/b",
        "editor": "e",
        "judge": "j",
        "endpoint": URL,
        "judge_endpoint": URL,
    }
    plan = plan_job(name, {key: value for key, value in values.items() if f"  {key}: ???" in text})
    assert plan["description"] and plan["hardware"]
    assert ("retired" in plan["departures"]) == name.startswith("paper")
    assert {"bridge", "train", "eval", "screen"} <= {stage["kind"] for stage in plan["stages"]}


@pytest.mark.parametrize("words", [["--help"], ["train", "--help"], ["run", "quickstart", "--dry-run"]])
def test_help_and_dry_runs_load_nothing_heavy_and_open_no_connection(words):
    program = f"""
import sys
def refuse(event, arguments):
    assert event not in ("socket.connect", "socket.getaddrinfo"), event
sys.addaudithook(refuse)
from bmc_platform.cli.main import dispatch
assert dispatch({words}) == 0
assert not {{"torch", "ray", "mlflow", "transformers"}} & sys.modules.keys()
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
