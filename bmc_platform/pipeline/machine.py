"""What this machine has, found without importing Ray or torch."""

import os
import shutil
import subprocess
from contextlib import suppress
from functools import cache
from pathlib import Path

# Ray's CPUs are only tickets. With more of them than cores, one library's actors never hold all those
# that another's tasks wait for.
TICKETS_PER_CORE = 4
SPARE_TICKETS = 4


def cores() -> int:
    """The cores that this process may use, within a container's quota."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with suppress(OSError, ValueError):
            quota, period = " ".join(Path("/sys/fs/cgroup", name).read_text() for name in names).split()
            if int(quota) > 0:
                count = min(count, max(1, int(quota) // int(period)))
    return count


def logical_cpus() -> int:
    return TICKETS_PER_CORE * cores() + SPARE_TICKETS


@cache
def gpu_names() -> list[str]:
    """Every NVIDIA GPU that the driver reports."""
    if not shutil.which("nvidia-smi"):
        return []
    listing = subprocess.run(
        ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"], capture_output=True, text=True
    )
    return listing.stdout.splitlines() if listing.returncode == 0 else []


def gpus() -> int:
    """The GPUs that this process may use."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return len(gpu_names())
    return min(len(gpu_names()), sum(item not in ("", "-1") for item in visible.split(",")))
