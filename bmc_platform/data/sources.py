"""What `data` names: the files to read, or a hub data set."""

import re
from collections.abc import Iterator
from typing import Any

from bmc_platform import storage
from bmc_platform.errors import UserError

FORMATS = ("jsonl", "ndjson", "json", "parquet", "arrow", "csv", "tsv")
COMPRESSIONS = ("gz", "bz2", "xz", "zst")
DATA_SUFFIX = re.compile(rf"(?:\.({'|'.join(FORMATS)}))?(?:\.({'|'.join(COMPRESSIONS)}))?$", re.IGNORECASE)
SIDECARS = (
    *(storage.MANIFEST, storage.CLAIM),
    *("state.json", "dataset_info.json", "dataset_infos.json", "dataset_dict.json"),
)
HELD_OUT = "test|validation|valid|val|dev|eval"
TRAIN_VARIANT = re.compile(r"(?:^|/)(train_[a-z_]+)(?:/|-\d+-of-\d+)")


def suffixes(uri: str) -> tuple[str, str]:
    """A file's format and compression, as its name gives them. Either may be empty."""
    match = DATA_SUFFIX.search(uri)
    assert match
    return (match[1] or "").lower(), (match[2] or "").lower()


def is_hub_dataset(data: str) -> bool:
    looks_like_one = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", data) and not any(suffixes(data))
    return bool(looks_like_one) and not storage.exists(data)


def data_files(data: str, split: str | None = None) -> list[str]:
    """The URIs of the files to read, in order."""
    found = storage.files(data)
    if not found and not storage.exists(data):
        raise UserError(f"No data at {data}. Give a file, a folder, a glob, or a hub data set as org/name.")
    if not storage.is_folder(data):
        if split:
            raise UserError(f"--split applies to a folder or a hub data set, and {data} is neither.")
        files = found if storage.exists(data) else [uri for uri in found if _is_data(storage.name(uri))]
    else:
        files = [storage.join(storage.absolute(data), name) for name in _of_split(_names(data), split, data)]
    if not files:
        raise UserError(f"{data} holds no data files. Their names end in {', '.join(FORMATS)}.")
    return files


def other_splits(data: str, split: str | None) -> list[str]:
    """The data files of a folder that are not read."""
    if not storage.is_folder(data):
        return []
    names = _names(data)
    return sorted(set(names) - set(_of_split(names, split, data)))


def _names(folder: str) -> list[str]:
    fs, path = storage.filesystem(folder)
    root = path if storage.is_local(folder) else fs.unstrip_protocol(path)
    return [name for uri in storage.files(folder) if _is_data(name := uri.removeprefix(root).lstrip("/"))]


def _is_data(relative: str) -> bool:
    name = storage.name(relative)
    if any(part.startswith((".", "__")) for part in relative.split("/")):
        return False
    if name in SIDECARS or name.endswith(f".{storage.MANIFEST}") or re.match(r"cache-\w+\.arrow$", name):
        return False
    return bool(suffixes(name)[0])


def _of_split(names: list[str], split: str | None, data: str) -> list[str]:
    """A folder often holds its test split too, which must not be trained on unasked."""

    def having(word: str) -> list[str]:
        return [name for name in names if re.search(rf"(?<![a-z])({word})(?![a-z])", name, re.IGNORECASE)]

    if split:
        own_folder = [name for name in names if name.startswith(f"{split}/")]
        if not (chosen := own_folder or having(re.escape(split))):
            raise UserError(f"{data} has no split '{split}'. Its files are: {', '.join(names[:20])}.")
        return chosen
    # In a saved DatasetDict, and the like, each split is a folder.
    if own_folder := [name for name in names if name.startswith("train/")]:
        return own_folder
    variants = sorted({match[1] for name in names if (match := TRAIN_VARIANT.search(name))})
    if len(variants) > 1:
        raise UserError(f"{data} has several training splits: {', '.join(variants)}. Pick one with --split.")
    held_out = set(having(HELD_OUT))
    if held_out and (training := having("train")):
        return training
    return [name for name in names if name not in held_out] or names


def hub_rows(data: str, subset: str | None, split: str | None, revision: str | None) -> Iterator[Any]:
    import datasets

    try:
        splits = datasets.load_dataset(data, subset, revision=revision)
    except (OSError, ValueError, RuntimeError, datasets.exceptions.DatasetsError) as error:
        raise UserError(
            f"'{data}' is not a file or folder here, and the hub did not give it ({error}). "
            "Check the name and the network, and set HF_TOKEN for a gated data set."
        ) from None
    if (split or "train") not in splits:
        raise UserError(
            f"{data} has no split '{split or 'train'}'. Pick one of {', '.join(splits)} with --split."
        )
    for batch in splits[split or "train"].with_format("arrow").iter(batch_size=256):
        yield from batch.to_pylist()
