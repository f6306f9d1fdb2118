"""Where a result came from: the code, the settings, and every stage before it."""

import hashlib
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import bmc_platform
import evals
from bmc_platform import storage
from bmc_platform.pipeline.inputs import Pinned

Labels = dict[str, Any]


@cache
def code_version() -> str:
    """The release and a digest of its source, which also tells edited checkouts apart."""
    source = hashlib.sha256()
    for package in (bmc_platform, evals):
        for file in sorted(Path(package.__path__[0]).rglob("*.py")):
            source.update(file.read_bytes())
    return f"{version('bmc-platform')}+{source.hexdigest()[:12]}"


def describe(stage: Pinned, out: str) -> tuple[Labels, Labels]:
    """A stage's MLflow parameters and tags.

    Earlier stages' settings are among the parameters (`train.method`, `bridge.editor`), so that the
    compare view can set scores against them.
    """
    given = stage.settings.model_dump(mode="json")
    parameters = stage.settings.result_settings()
    # A parameter may not change when a run resumes, and these may.
    tags = {f"bmc.runtime.{name}": value for name, value in given.items() if name not in parameters}
    tags |= {"bmc.kind": stage.kind, "bmc.key": stage.key, "bmc.out": out, "bmc.code": code_version()}
    tags |= {f"bmc.input.{name}": identity for name, identity in stage.inputs.items()}

    uris = [given[name] for name in stage.inputs]
    for uri in uris:  # grows as it goes: the nearest stage of each kind is the one described
        manifest = storage.read_manifest(uri) if isinstance(uri, str) else None
        if manifest is None or f"bmc.from.{manifest.kind}" in tags:
            continue
        tags[f"bmc.from.{manifest.kind}"] = manifest.mlflow_run_id
        tags |= {f"bmc.input.{manifest.kind}.{name}": value for name, value in manifest.inputs.items()}
        parameters |= {f"{manifest.kind}.{name}": value for name, value in manifest.settings.items()}
        uris += [manifest.settings.get(name) for name in manifest.inputs]
    return parameters, tags
