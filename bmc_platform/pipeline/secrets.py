"""Credentials on their way to workers.

A runtime environment shows in job listings, the dashboard and Ray's logs. So credentials travel in Ray's
key-value store, which none of those lists, and only the key to them is put in the environment.
"""

import json
import os
from collections.abc import Iterable

KEY_VARIABLE = "BMC_SECRETS_KEY"
NAMES_VARIABLE = "BMC_SECRETS"  # more variables to pass on, with commas between
NAMESPACE = b"bmc-secrets"

# The hub, object stores and MLflow. Those that name a file stay behind: other nodes do not have it.
STANDARD = (
    "HF_TOKEN",
    "HF_ENDPOINT",
    "AWS_ACCESS_KEY_ID",
    "AWS_SECRET_ACCESS_KEY",
    "AWS_SESSION_TOKEN",
    "AWS_REGION",
    "AWS_DEFAULT_REGION",
    "AWS_ENDPOINT_URL",
    "AWS_ENDPOINT_URL_S3",
    "FSSPEC_S3",
    "FSSPEC_GCS",
    "MLFLOW_TRACKING_URI",
    "MLFLOW_TRACKING_USERNAME",
    "MLFLOW_TRACKING_PASSWORD",
    "MLFLOW_TRACKING_TOKEN",
    "MLFLOW_S3_ENDPOINT_URL",
)


def collect(names: Iterable[str], *, for_other_machines: bool) -> dict[str, str]:
    """The values that this process has for these variables and the standard ones."""
    wanted = (*STANDARD, *names, *os.environ.get(NAMES_VARIABLE, "").split(","))
    values = {name: os.environ[name] for name in wanted if os.environ.get(name)}
    if for_other_machines:
        from huggingface_hub import get_token

        if token := get_token():  # `hf auth login` leaves it in a file
            values["HF_TOKEN"] = token
    return values


def publish(key: str, values: dict[str, str]) -> None:
    from ray.experimental.internal_kv import _internal_kv_put

    _internal_kv_put(key, json.dumps(values), namespace=NAMESPACE)


def withdraw(key: str) -> None:
    from ray.experimental.internal_kv import _internal_kv_del

    _internal_kv_del(key, namespace=NAMESPACE)


def adopt() -> None:
    """In a worker: put the driver's credentials into the environment."""
    from ray.experimental.internal_kv import _internal_kv_get

    if key := os.environ.get(KEY_VARIABLE):
        os.environ.update(json.loads(_internal_kv_get(key, namespace=NAMESPACE) or "{}"))
