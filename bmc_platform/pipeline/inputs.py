"""Pinning a stage's inputs, and the key that identifies its result."""

import hashlib
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeGuard

from bmc_platform import models, storage
from bmc_platform.data import sources
from bmc_platform.errors import UserError
from bmc_platform.outages import patiently
from bmc_platform.pipeline.stages import STAGES
from bmc_platform.settings import Input, ResourceSettings, Settings

# Smaller files are hashed every time. A larger one is hashed again only once it has been touched.
LARGE_FILE_BYTES = 32 * 2**20


@dataclass(frozen=True)
class Item:
    """One file, data set or model that a setting names."""

    setting: str
    kind: str
    value: str
    split: str | None
    revision: str | None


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


def each_input(settings: Settings) -> Iterator[Item]:
    """Everything outside its settings that a stage reads."""
    for name, marker in settings.marked(Input).items():
        given = getattr(settings, name)
        if given is None or (marker.unless and getattr(settings, marker.unless)):
            continue
        prefix = name.removesuffix("data")  # `data` has `split`, and `validation_data` has `validation_split`
        split, revision = (getattr(settings, prefix + key, None) for key in ("split", "revision"))
        for value in given if isinstance(given, list | tuple) else [given]:
            if marker.kind != "name_or_file" or is_file_name(value):
                yield Item(name, marker.kind, value, split, revision)


def runs_a_model(settings: Settings) -> TypeGuard[ResourceSettings]:
    """Whether the stage loads weights itself, where another asks an endpoint or only reads files."""
    loaded = (item for item in each_input(settings) if item.kind == "model" and item.setting != "tokenizer")
    return isinstance(settings, ResourceSettings) and any(loaded)


def check_offline(item: Item) -> None:
    """Refuse an input that is wrong as far as this machine's disk can tell."""
    if not storage.is_local(item.value) or _is_on_hub(item):
        return
    if item.kind == "model":
        models.folder_uri(item.value)
    else:
        _files(item)


def identify(item: Item) -> tuple[str, str]:
    """A name for the input that means the same everywhere, and what stands for its content."""
    if item.kind == "model":
        pinned = models.pin(item.value)
        return pinned, _model_identity(pinned)
    if _is_on_hub(item):
        return item.value, f"{item.value}@{_dataset_commit(item.value, item.revision)}"
    uri = storage.absolute(item.value)
    run = storage.read_manifest(uri) if item.kind == "file" and storage.is_folder(uri) else None
    content = run.digest if run else content_digest(_files(item))
    # A benchmark's results are filed under its file's name.
    return uri, f"{storage.name(uri)}:{content}" if item.kind == "name_or_file" else content


def pin(kind: str, settings: Settings) -> Pinned:
    wanted = list(each_input(settings))
    for item in wanted:
        check_offline(item)  # a missing file is reported before the hub is asked anything
    changes: dict[str, Any] = {}
    identities: dict[str, dict[str, str]] = {}
    for item in wanted:
        name, (pinned, identity) = item.setting, identify(item)
        if name == "data" and _is_on_hub(item):
            changes["revision"] = identity.rpartition("@")[2]
        changes[name] = _replaced(changes.get(name, getattr(settings, name)), {item.value: pinned})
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


def _is_on_hub(item: Item) -> bool:
    if item.kind == "model":
        return models.is_hub_id(item.value)
    return item.kind == "data" and sources.is_hub_dataset(item.value)


def _files(item: Item) -> list[str]:
    found = sources.data_files(item.value, item.split) if item.kind == "data" else storage.files(item.value)
    if not found:
        raise UserError(f"Nothing to read at {item.value}, given as '{item.setting}'. Check the path.")
    # A checkpoint's record stands for its weights, which are huge, and which a live run prunes.
    return [uri for uri in found if storage.name(uri) == models.CHECKPOINT_RECORD] or found


def _file_digest(uri: str) -> str:
    def from_content() -> str:
        with storage.reader(uri) as file:
            return hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]

    if not storage.is_local(uri):
        fs, path = storage.filesystem(uri)
        is_small = patiently(uri, lambda: fs.size(path)) < LARGE_FILE_BYTES
        return from_content() if is_small else storage.version(uri)
    if (status := os.stat(uri)).st_size < LARGE_FILE_BYTES:
        return from_content()
    note = storage.home() / "digests" / digest([uri, status.st_size, status.st_mtime_ns, status.st_ctime_ns])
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
