"""`bmc doctor`: try each thing that a job depends on, and give the cure for what fails."""

import os
import platform
import shutil
import subprocess
import sys
import uuid
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Literal

import requests
from packaging.requirements import Requirement

from bmc_platform import models, outages, storage
from bmc_platform.environment import stay_quiet, variables_set
from bmc_platform.errors import StageError, UserError
from bmc_platform.pipeline import jobs_api, machine, session, tracking
from bmc_platform.pipeline.remote_settings import DoctorSettings
from bmc_platform.stage import Summary

LITTLE_DISK_GIB = 10
WAIT_SECONDS = 120


@dataclass(frozen=True)
class Finding:
    status: Literal["ok", "warn", "fail"]
    finding: str
    cure: str = ""


def run(settings: DoctorSettings) -> Summary:
    stay_quiet()
    checks: list[tuple[str, Callable[[], Finding]]] = [
        ("versions", check_versions),
        ("GPUs", check_gpus),
        ("vLLM", check_vllm),
        ("Ray", partial(check_ray, settings.address)),
        ("storage", partial(check_storage, settings.out)),
        ("MLflow", check_mlflow),
        *(("endpoint", partial(check_endpoint, url, settings.api_key_env)) for url in settings.endpoint),
        *(("model", partial(check_model, model)) for model in settings.model),
    ]
    with variables_set({outages.PATIENCE_VARIABLE: "0"}):
        results = [{"name": name, **asdict(_attempt(check))} for name, check in checks]
    return {"ok": all(result["status"] != "fail" for result in results), "checks": results}


def _attempt(check: Callable[[], Finding]) -> Finding:
    """One broken thing must not hide the state of the rest."""
    try:
        return check()
    except (UserError, StageError) as error:
        cause, _, cure = str(error).rpartition(". ")  # such a message ends with its cure
        return Finding("fail", f"{cause}.", cure) if cause else Finding("fail", cure, "Correct that setting.")
    except Exception as error:
        reason = tracking.without_credentials(f"{type(error).__name__}: {error}")[:400]
        return Finding("fail", reason, "If a package is broken, install bmc-platform in a new environment.")


def _installed(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def check_versions() -> Finding:
    needed = [Requirement(line) for line in metadata.requires("bmc-platform") or []]
    unmet = [
        need
        for need in needed
        if not need.marker or need.marker.evaluate({"extra": ""})
        if not (found := _installed(need.name)) or not need.specifier.contains(found, prereleases=True)
    ]
    if unmet:
        found = ", ".join(f"{need.name} is {_installed(need.name) or 'missing'}" for need in unmet)
        return Finding("fail", f"{found}.", "Run: pip install " + " ".join(f"'{need}'" for need in unmet))
    main = ("bmc-platform", "torch", "transformers", "ray", "mlflow")
    versions = ", ".join(f"{package} {_installed(package)}" for package in main)
    return Finding("ok", f"Python {platform.python_version()}, {versions}.")


def _python_failure(code: str) -> str | None:
    """Run code in a process of its own, since a bad driver can crash it. Gives its last words."""
    done = subprocess.run(
        [sys.executable, "-P", "-c", code], capture_output=True, text=True, timeout=WAIT_SECONDS
    )
    last_line = done.stderr.strip().rpartition("\n")[2]
    return (last_line or f"exit status {done.returncode}") if done.returncode else None


def check_gpus() -> Finding:
    if not machine.gpus():
        if shutil.which("nvidia-smi") and not machine.gpu_names():
            cure = "If this machine has a GPU, run nvidia-smi to see why, and reinstall NVIDIA's driver."
            return Finding("warn", "nvidia-smi finds no GPU.", cure)
        return Finding("ok", f"None. Local stages run on {machine.cores()} CPU cores.")
    found = f"{machine.gpus()} {' and '.join(dict.fromkeys(machine.gpu_names()))}"
    if failure := _python_failure("import torch; torch.ones(1, device='cuda').sum().item()"):
        cure = "Install a CUDA build of torch that your driver supports: pip install 'bmc-platform[gpu]'"
        return Finding("fail", f"{found}, but torch cannot compute there: {failure}", cure)
    return Finding("ok", f"{found}.")


def check_vllm() -> Finding:
    cure = "Run: pip install 'bmc-platform[gpu]'"
    if not machine.gpus():
        return Finding("ok", "Not needed without a GPU.")
    if not _installed("vllm"):
        return Finding("warn", "Not installed, so generation is slower than it could be.", cure)
    if failure := _python_failure("from vllm import LLM"):
        return Finding("fail", f"It does not load: {failure}", f"It must match torch and CUDA. {cure}")
    return Finding("ok", f"Version {_installed('vllm')}.")


def check_ray(address: str | None) -> Finding:
    address = address or jobs_api.default_address()
    if address and address.startswith(("http://", "https://")):
        return _check_dashboard(jobs_api.JobsApi(address))
    session.connect(address)
    nodes = "; ".join(map(str, session.node_types()))
    if not session.is_embedded():
        return Finding("ok", f"Joined the cluster. Its nodes: {nodes}.")
    import ray

    ray.get(ray.remote(lambda: None).remote(), timeout=WAIT_SECONDS)
    return Finding("ok", f"A private Ray starts and runs a task on {nodes}.")


def _check_dashboard(api: jobs_api.JobsApi) -> Finding:
    url, theirs, ours = api.address, api.ray_version(), _installed("ray") or ""
    if not api.needs_token():
        cure = "Restart it with RAY_AUTH_MODE=token, as the files in cluster/ do."
        return Finding("warn", f"{url} asks for no token: whoever can reach it can run code there.", cure)
    if theirs.split(".")[:2] != ours.split(".")[:2]:
        cure = "Install this release of bmc-platform on the cluster, or rebuild its image."
        return Finding("fail", f"{url} runs Ray {theirs}, and this release needs {ours}.", cure)
    return Finding("ok", f"{url} runs Ray {theirs}, and accepts your token.")


def check_storage(out: str) -> Finding:
    folder = storage.absolute(out)
    while storage.is_local(folder) and not storage.exists(folder):
        folder = storage.parent(folder)  # checking must not leave a folder behind
    probe = storage.join(folder, f".bmc-doctor-{uuid.uuid4().hex}")
    try:
        storage.write_text(probe, probe)
        intact = storage.read_text(probe) == probe
        storage.remove(probe)
    except OSError as error:
        cure = "Check that the folder or bucket exists and is yours to write, or choose another --out."
        return Finding("fail", f"Cannot write in {folder}: {error.strerror or error}.", cure)
    if not intact:
        return Finding("fail", f"{folder} gave back something other than was written.", "Use another store.")
    for local in filter(storage.is_local, (folder, str(storage.home()))):
        if (free := shutil.disk_usage(Path(local)).free / 2**30) < LITTLE_DISK_GIB:
            cure = "Free some space, or move --out or BMC_HOME to a larger disk."
            return Finding("warn", f"Only {free:.1f} GiB is free in {local}.", cure)
    return Finding("ok", f"Wrote, read and removed a file in {folder}.")


def check_mlflow() -> Finding:
    tracking.open_experiment()
    return Finding("ok", f"Runs go to {tracking.without_credentials(tracking.store_uri())}.")


def check_endpoint(url: str, key_variable: str) -> Finding:
    key = os.environ.get(key_variable, "").strip()
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    try:
        response = requests.get(f"{url}/models", headers=headers, timeout=20)
    except (requests.RequestException, ValueError) as error:  # the message could quote the key
        cure = "Check the address, and that the server is running."
        return Finding("fail", f"{url} does not answer ({type(error).__name__}).", cure)
    if response.status_code in (401, 403):
        problem = "refused the key" if key else "needs a key"
        return Finding("fail", f"{url} {problem}.", f"Put a valid one in {key_variable}.")
    try:
        names = [str(model["id"]) for model in response.json()["data"]]
    except (ValueError, KeyError, TypeError):
        cure = "Give the base of an OpenAI-compatible API, which usually ends in /v1."
        return Finding("fail", f"{url}/models gave HTTP {response.status_code} and no list of models.", cure)
    more = f" and {len(names) - 5} more" if len(names) > 5 else ""
    return Finding("ok", f"{url} serves {', '.join(names[:5]) or 'no model yet'}{more}.")


def check_model(reference: str) -> Finding:
    try:
        return Finding("ok", f"Found {models.pin(reference)}.")
    except UserError as error:
        return Finding("fail", str(error), "A model is a hub id, a model folder or a finished run's output.")
