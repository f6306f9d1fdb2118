"""What MLflow holds. Kept apart from support.py, which the GPU tests import."""

from mlflow import MlflowClient

from bmc_platform import storage
from bmc_platform.pipeline import tracking


def tracked_steps(out):
    client = MlflowClient(tracking.store_uri())
    points = client.get_metric_history(storage.read_manifest(str(out)).mlflow_run_id, "loss")
    return sorted(point.step for point in points)
