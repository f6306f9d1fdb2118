"""Packing a job with the local files that it reads, for a cluster that has none of them."""

import io
import re
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import yaml

from bmc_platform import models, storage
from bmc_platform.errors import UserError
from bmc_platform.pipeline import inputs, jobs
from bmc_platform.pipeline.jobs import Job
from bmc_platform.progress import say

JOB_FILE = "job.yaml"
# Ray's dashboard takes 100 MiB in one request. What does not fit goes through object storage.
PACKAGE_BYTES = 64 * 2**20
WILDCARD = re.compile(r"[*?[]")


@dataclass(frozen=True)
class Parcel:
    """One input of a job: a file, folder or glob."""

    root: Path  # its name, and those of its files, start from this folder
    name: str
    files: tuple[Path, ...]

    @property
    def size(self) -> int:
        return sum(file.stat().st_size for file in self.files)

    def members(self) -> dict[str, Path]:
        return {file.relative_to(self.root).as_posix(): file for file in self.files}

    def label(self) -> str:
        """The same for the same content, so that a second submission uploads nothing again."""
        return inputs.digest([list(self.members()), inputs.content_digest(list(map(str, self.files)))])[:24]


def local_inputs(job: Job) -> dict[tuple[str, str], Parcel]:
    """By kind and path. Hub ids and remote URIs are for the cluster to fetch."""
    found: dict[tuple[str, str], Parcel] = {}

    def note(kind: str, value: str) -> str:
        if value.startswith("/") and (kind, value) not in found:
            found[kind, value] = _parcel(kind, value)
        return value

    jobs.map_inputs(job, note)
    return found


def _parcel(kind: str, value: str) -> Parcel:
    path = Path(value)
    root = path.parent
    while not path.exists() and WILDCARD.search(str(root)) and not root.is_dir():
        root = root.parent
    if kind == "model":
        files = _model_files(value)
    else:
        # A folder's hidden files, such as .env and .git, are nobody's data.
        files = [
            file
            for file in map(Path, storage.files(value))
            if not (path.is_dir() and any(part.startswith(".") for part in file.relative_to(path).parts))
        ]
    if storage.read_manifest(value):
        files.append(Path(storage.manifest_uri(value)))
    return Parcel(root, path.relative_to(root).as_posix(), tuple(dict.fromkeys(files)))


def _model_files(reference: str) -> list[Path]:
    """Without the checkpoints of the run that made it."""
    folder = Path(models.folder_uri(reference))
    if not (folder / models.CONFIG).exists():
        base = models.adapter_base(str(folder))
        if storage.is_local(base) and not models.is_hub_id(base):
            raise UserError(
                f"{reference} is an adapter on {base}, which the cluster cannot see. Put that model in "
                f"object storage, and give its URI as base_model_name_or_path in {models.ADAPTER_CONFIG}."
            )
    return sorted(file for file in folder.iterdir() if file.is_file() and not file.name.startswith("."))


def too_large(parcels: Mapping[tuple[str, str], Parcel]) -> list[Parcel]:
    """Those left over once the package has been filled, smallest first."""
    total = 0
    by_size = sorted(set(parcels.values()), key=lambda parcel: (parcel.size, parcel.root, parcel.name))
    return [parcel for parcel in by_size if (total := total + parcel.size) > PACKAGE_BYTES]


def pack(job: Job, parcels: Mapping[tuple[str, str], Parcel], uploads: str) -> bytes:
    """A zip of the job file and its inputs, but for the large ones, which are copied to `uploads`."""
    large = too_large(parcels)
    places = {}
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:

        def add(name: str, content: bytes) -> None:
            # With no dates in it, the same job gives the same package, which nodes unpack once.
            if name not in archive.NameToInfo:
                archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED, 1)

        for key, parcel in parcels.items():
            if parcel in large:
                places[key] = storage.join(_uploaded(parcel, uploads), parcel.name)
                continue
            folder = f"inputs/{parcel.label()}"
            places[key] = f"./{folder}/{parcel.name}"
            for name, file in parcel.members().items():
                add(f"{folder}/{name}", file.read_bytes())
        moved = jobs.map_inputs(job, lambda kind, value: places.get((kind, value), value))
        add(JOB_FILE, yaml.safe_dump(moved.model_dump(exclude={"vars"}), sort_keys=False).encode())
    return buffer.getvalue()


def _uploaded(parcel: Parcel, uploads: str) -> str:
    folder = storage.join(uploads, parcel.label())
    if not storage.exists(f"{folder}.complete"):
        say(f"Uploading {parcel.root / parcel.name} ({parcel.size / 2**20:,.0f} MiB) to {folder}.")
        for name, file in parcel.members().items():
            storage.upload(file, storage.join(folder, name))
        storage.write_text(f"{folder}.complete", "")
    return folder
