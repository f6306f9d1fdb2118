import uuid

from bmc_platform.pipeline import tracking
from tests.cluster.processes import free_ports


def test_a_restarted_stage_keeps_its_run_and_repeats_no_step(mlflow_client):
    identity = uuid.uuid4().hex
    first = tracking.Run("train", identity, lambda: ({"beta": 0.1}, {"workers": 2}))
    for step in (1, 2):
        first.log_metrics({"loss": step}, step)
    first.abandon("KILLED")
    second = tracking.Run("train", identity, lambda: ({"beta": 0.1}, {"workers": 1}))
    for step in (1, 2, 3):
        second.log_metrics({"loss": step}, step)
    second.finish({"loss": 3, "dropped": {"too long!": 4}})

    run = mlflow_client.get_run(first.id)
    assert second.id == first.id and run.info.status == "FINISHED"
    assert sorted(point.step for point in mlflow_client.get_metric_history(first.id, "loss")) == [1, 2, 3]
    assert run.data.metrics["dropped/too_long_"] == 4


def test_a_server_that_is_not_there_is_a_mistake_that_shows_no_password(bmc, answers, monkeypatch):
    monkeypatch.setattr(tracking, "FIRST_CONTACT_SECONDS", 0)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://me:hunter2@127.0.0.1:{free_ports(1)[0]}")
    result = bmc("eval", "--benchmark", "sums.jsonl", "--responses", "good.jsonl", "--out", "out")
    assert result.status == 2 and "MLFLOW_TRACKING_URI" in result.err and "hunter2" not in result.err
