"""Pinning a stage's inputs, and the key that identifies its result."""

import hashlib
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from bmc_platform import models, storage
from bmc_platform.data import sources
from bmc_platform.errors import UserError
from bmc_platform.pipeline.stages import STAGES
from bmc_platform.settings import Input, Settings

# Smaller files are hashed every time. A larger one is hashed again only once it has been touched.
LARGE_FILE_BYTES = 32 * 2**20


@dataclass(frozen=True)
class Pinned:
    """A stage whose inputs mean the same on every node and at any later time."""

    kind: str
    settings: Settings
    inputs: dict[str, str]  # a digest or a hub revision for each input setting
    key: str


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def is_file_name(value: str) -> bool:
    """Whether a setting that takes a built-in name or a file was given a file."""
    return "/" in value or "." in value


def each_input(settings: Settings) -> Iterator[tuple[str, str, str]]:
    """(setting, kind, value) for everything outside the settings that the stage reads."""
    for name, marker in settings.marked(Input).items():
        given = getattr(settings, name)
        if given is None or (marker.unless and getattr(settings, marker.unless)):
            continue
        for value in given if isinstance(given, list | tuple) else [given]:
            if marker.kind != "name_or_file" or is_file_name(value):
                yield name, marker.kind, value


def check_offline(name: str, kind: str, value: str) -> None:
    """Refuse an input that is wrong as far as this machine's disk can tell."""
    if not storage.is_local(value) or _is_on_hub(kind, value):
        return
    if kind == "model":
        models.folder_uri(value)
    else:
        _files(name, kind, value)


def pin(kind: str, settings: Settings) -> Pinned:
    wanted = list(each_input(settings))
    for item in wanted:
        check_offline(*item)  # a missing file is reported before the hub is asked anything
    changes: dict[str, Any] = {}
    identities: dict[str, dict[str, str]] = {}
    for name, input_kind, value in wanted:
        pinned = value
        if input_kind == "model":
            pinned = models.pin(value)
            identity = _model_identity(pinned)
        elif _is_on_hub(input_kind, value):
            has_revision = name == "data" and hasattr(settings, "revision")
            commit = _dataset_commit(value, getattr(settings, "revision", None) if has_revision else None)
            changes |= {"revision": commit} if has_revision else {}
            identity = f"{value}@{commit}"
        else:
            pinned = storage.absolute(value)
            identity = content_digest(_files(name, input_kind, pinned))
            if input_kind == "name_or_file":
                identity = f"{storage.name(pinned)}:{identity}"  # results are filed under this name
        changes[name] = _replaced(changes.get(name, getattr(settings, name)), {value: pinned})
        identities.setdefault(name, {})[pinned] = identity
    settings = settings.model_copy(update=changes)
    # An input counts by its content, so moving a file reruns nothing.
    result = {
        name: _replaced(value, identities[name]) if name in identities else value
        for name, value in settings.result_settings().items()
    }
    inputs = {name: " ".join(found.values()) for name, found in identities.items()}
    return Pinned(kind, settings, inputs, digest([kind, STAGES[kind].version, result]))


def content_digest(uris: list[str]) -> str:
    digests = [_file_digest(uri) for uri in uris]
    return digests[0] if len(uris) == 1 else digest(list(zip(map(storage.name, uris), digests, strict=True)))


def _replaced(value: Any, replacements: dict[str, str]) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(replacements.get(item, item) for item in value)
    return replacements.get(value, value)


def _is_on_hub(kind: str, value: str) -> bool:
    return models.is_hub_id(value) if kind == "model" else kind == "data" and sources.is_hub_dataset(value)


def _files(name: str, kind: str, uri: str) -> list[str]:
    found = sources.data_files(uri) if kind == "data" else storage.files(uri)
    if not found:
        raise UserError(f"Nothing to read at {uri}, given as '{name}'. Check the path.")
    return found


def _file_digest(uri: str) -> str:
    def from_content() -> str:
        with storage.reader(uri) as file:
            return hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[arg-type]

    fs, path = storage.filesystem(uri)
    if fs.size(path) < LARGE_FILE_BYTES:
        return from_content()
    if not storage.is_local(uri):
        return str(fs.checksum(path))
    status = os.stat(path)
    note = storage.home() / "digests" / digest([path, status.st_size, status.st_mtime_ns, status.st_ctime_ns])
    if not note.exists():
        storage.write_text(str(note), from_content())
    return note.read_text()


def _model_identity(pinned: str) -> str:
    if models.is_hub_id(pinned):
        return pinned
    if manifest := storage.read_manifest(pinned):
        return manifest.digest
    folder = models.folder_uri(pinned)
    uris = [storage.join(folder, name) for name in storage.children(folder) if not name.startswith(".")]
    own = content_digest([uri for uri in uris if not storage.is_folder(uri)])
    if storage.join(folder, models.CONFIG) in uris:
        return own
    return digest([own, _model_identity(models.pin(models.adapter_base(folder)))])


def _dataset_commit(repository: str, revision: str | None) -> str:
    if revision and len(revision) == 40 and set(revision) <= set("0123456789abcdef"):
        return revision
    from huggingface_hub import dataset_info

    # Remembered, as a model's revision is, so that a later commit does not strand a run in progress.
    note = storage.home() / "revisions" / digest([repository, revision])
    if not note.exists():
        try:
            storage.write_text(str(note), str(dataset_info(repository, revision=revision).sha))
        except Exception as error:
            raise UserError(
                f"'{repository}' is not a file here, and the hub did not give it as a data set "
                f"({type(error).__name__}). Check the name and the network, and set HF_TOKEN for a gated one."
            ) from None
    return note.read_text()
