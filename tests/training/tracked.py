"""What MLflow holds. Kept apart from support.py, which the GPU tests import."""

from mlflow import MlflowClient

from bmc_platform import storage
from bmc_platform.pipeline import tracking


def tracked_steps(out):
    """The steps of the stage's run, which must be its only one."""
    client = MlflowClient(tracking.store_uri())
    run = client.get_run(storage.read_manifest(str(out)).mlflow_run_id)
    assert (
        len(client.search_runs([run.info.experiment_id], f"tags.`bmc.id` = '{run.data.tags['bmc.id']}'")) == 1
    )
    return sorted(point.step for point in client.get_metric_history(run.info.run_id, "loss"))
