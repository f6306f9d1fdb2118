"""Which paths every node of a cluster can see."""

import os
from collections.abc import Mapping
from pathlib import Path

import psutil

from bmc_platform import storage
from bmc_platform.errors import UserError

DECLARED = "BMC_SHARED_PATHS"
NETWORK_FILE_SYSTEMS = ("nfs", "lustre", "gpfs", "beegfs", "wekafs", "ceph", "cifs", "fuse.glusterfs")
# Ray unpacks a job's files under this name on every node, and deletes them some time after the job.
JOB_FILES = "working_dir_files"


def check(uris: Mapping[str, str], *, several_nodes: bool) -> None:
    """Refuse a place that other nodes cannot see, or that Ray will delete. Keys say what each one is."""
    for what, uri in uris.items():
        location = uri.removeprefix("sqlite:///")
        if not storage.is_local(location):
            continue
        path = Path(storage.absolute(location)).resolve()
        cure = (
            "Set MLFLOW_TRACKING_URI to an MLflow server"
            if "mlflow" in what.lower()
            else "Use object storage (s3://... or gs://...)"
        )
        if JOB_FILES in path.parts:
            if not path.exists():
                raise UserError(f"The {what} would be in Ray's temporary copy of the job's files. {cure}.")
        elif several_nodes and not is_shared(path):
            raise UserError(
                f"The {what} ({path}) is on one node's disk, which the cluster's other nodes cannot see. "
                f"{cure}. If every node does mount it, add the mount to {DECLARED}."
            )


def is_shared(path: Path) -> bool:
    declared = filter(None, os.environ.get(DECLARED, "").split(os.pathsep))
    if any(path.is_relative_to(Path(folder).resolve()) for folder in declared):
        return True
    mounts = [mount for mount in psutil.disk_partitions(all=True) if path.is_relative_to(mount.mountpoint)]
    innermost = max(mounts, key=lambda mount: len(mount.mountpoint), default=None)
    return innermost is not None and innermost.fstype.startswith(NETWORK_FILE_SYSTEMS)
