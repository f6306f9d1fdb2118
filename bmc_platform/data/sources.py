"""What `data` names: the files to read, or a hub data set."""

import os
import re
from collections import Counter
from typing import Any

from bmc_platform import storage
from bmc_platform.errors import UserError

FORMATS = ("jsonl", "ndjson", "json", "parquet", "arrow", "csv", "tsv")
COMPRESSIONS = ("gz", "bz2", "xz", "zst", "zip")
DATA_SUFFIX = re.compile(rf"(?:\.({'|'.join(FORMATS)}))?(?:\.({'|'.join(COMPRESSIONS)}))?$", re.IGNORECASE)
SIDECARS = (
    *(storage.MANIFEST, storage.CLAIM),
    *("state.json", "dataset_info.json", "dataset_infos.json", "dataset_dict.json"),
)
# Data perhaps, but a folder is not searched for it.
UNLISTED = (".txt", ".xlsx", ".xls", ".ods", ".tar", *(f".{ending}" for ending in COMPRESSIONS))
ALL_SPLITS = "all"
TRAINING = "train(?:ing)?(?:set|data)?"
HELD_OUT = "(?:test(?:ing)?|val(?:id(?:ation)?)?|dev|eval(?:uation)?|h[eo]ld[-_]?out)(?:set|data)?"


def suffixes(uri: str) -> tuple[str, str]:
    """A file's format and compression, as its name gives them. Either may be empty."""
    match = DATA_SUFFIX.search(uri)
    assert match
    return (match[1] or "").lower(), (match[2] or "").lower()


def is_hub_dataset(data: str) -> bool:
    looks_like_one = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", data) and not data.lower().endswith(UNLISTED)
    # `data/typo` is a mistyped path if `data` is here, and the hub need not hear of it.
    return bool(looks_like_one) and not (any(suffixes(data)) or storage.exists(data.partition("/")[0]))


def data_files(data: str, split: str | None = None) -> list[str]:
    """The URIs of the files to read, in order."""
    if storage.is_folder(data):
        names = _of_split(list(filter(is_data, _names(data))), split, data)
        files = [storage.join(storage.absolute(data), name) for name in names]
        _refuse_copies(files, data)
    elif storage.exists(data):
        if storage.is_local(data) and not os.path.isfile(storage.absolute(data)):
            raise UserError(
                f"{data} is a pipe or a device, and data is read more than once. Save it as a file."
            )
        files = storage.files(data)
    elif found := storage.files(data):
        fixed = re.split(r"[*?[]", storage.absolute(data))[0].rpartition("/")[0]
        matched = [uri for uri in found if _is_visible(uri.removeprefix(f"{fixed}/"))]
        files = matched if data.lower().endswith(UNLISTED) else [uri for uri in matched if suffixes(uri)[0]]
    else:
        raise UserError(f"No data at {data}. Give a file, a folder, a glob, or a hub data set as org/name.")
    if not files:
        raise UserError(
            f"{data} holds no files whose names end in {', '.join(FORMATS)}. Name the file itself."
        )
    return files


def files_left_out(data: str, split: str | None) -> list[str]:
    """The files of a folder that may hold data and are not read."""
    if not storage.is_folder(data):
        return []
    names = _names(data)
    read = set(_of_split(list(filter(is_data, names)), split, data))
    return [name for name in names if name not in read and (is_data(name) or name.lower().endswith(UNLISTED))]


def is_data(relative: str) -> bool:
    return _is_visible(relative) and bool(suffixes(relative)[0])


def _names(folder: str) -> list[str]:
    fs, path = storage.filesystem(folder)
    root = path if storage.is_local(folder) else fs.unstrip_protocol(path)
    return [name for uri in storage.files(folder) if _is_visible(name := uri.removeprefix(root).lstrip("/"))]


def _is_visible(relative: str) -> bool:
    name = storage.name(relative)
    if any(part.startswith((".", "__", "~$")) for part in relative.split("/")):
        return False
    return not (
        name in SIDECARS or name.endswith(f".{storage.MANIFEST}") or re.match(r"cache-\w+\.arrow$", name)
    )


def _refuse_copies(files: list[str], folder: str) -> None:
    """The same rows in two forms would be trained on twice."""
    stems = [DATA_SUFFIX.sub("", uri, count=1) for uri in files]
    twice = {stem for stem, count in Counter(stems).items() if count > 1}
    twins = [uri for uri, stem in zip(files, stems, strict=True) if stem in twice]
    listed = set(storage.files(folder))
    made = [uri for uri in files if f"{uri}.{storage.MANIFEST}" in listed]
    if not twins and 0 < len(made) < len(files):  # a stage's output, beside what it was made from
        twins = [made[0], next(uri for uri in files if uri not in made)]
    if twins:
        raise UserError(
            f"{folder} holds {storage.name(twins[0])} and {storage.name(twins[1])}, which may be the same "
            "rows. Name one file, or the ones that you want with a glob."
        )


def _of_split(names: list[str], split: str | None, data: str) -> list[str]:
    """A folder often holds its test split too, which must not be trained on unasked."""

    def having(word: str) -> list[str]:
        # `pairsTest` has the word, and `latest` does not.
        whole_word = rf"(?:(?<![A-Za-z])|(?<=[a-z])(?=[A-Z]))(?i:{word})(?![a-z])"
        return [name for name in names if re.search(whole_word, name)]

    if split == ALL_SPLITS:
        return names
    wanted = split or "train"
    # In a saved DatasetDict, and the like, each split is a folder.
    if own_folder := [name for name in names if name.startswith(f"{wanted}/")]:
        return own_folder
    variant = re.compile(rf"(?:^|/)({re.escape(wanted)}_[a-z_]+)(?:/|-\d+-of-\d+)")
    if len(variants := sorted({match[1] for name in names if (match := variant.search(name))})) > 1:
        raise UserError(f"{data} has several such splits: {', '.join(variants)}. Pick one with --split.")
    held_out = set(having(HELD_OUT))
    training = [name for name in having(TRAINING) if name not in held_out]
    if not split:
        return (
            training if held_out and training else [name for name in names if name not in held_out] or names
        )
    if not (chosen := training if split == "train" else having(re.escape(split))):
        raise UserError(f"{data} has no split '{split}'. Its files are: {', '.join(names[:20])}.")
    return chosen


def hub_files(data: str, subset: str | None, split: str | None, revision: str | None) -> list[str]:
    """Local files with the rows of a hub data set's split."""
    import datasets

    def chosen(splits: Any) -> Any:
        if (wanted := split or "train") not in splits:
            names = ", ".join(map(str, splits))
            raise UserError(f"{data} has no split '{wanted}'. Pick one of {names} with --split.")
        return splits[wanted]

    try:
        builder = datasets.load_dataset_builder(data, subset, revision=revision)
        if builder.name == "csv":  # `datasets` would read 007 as a number, and NA as nothing
            return list(
                map(str, datasets.DownloadManager().download(list(chosen(builder.config.data_files))))
            )
        builder.download_and_prepare()
        return [file["filename"] for file in chosen(builder.as_dataset()).cache_files]
    except (OSError, ValueError, RuntimeError, datasets.exceptions.DatasetsError) as error:
        raise UserError(
            f"'{data}' is not a file or folder here, and the hub did not give it ({error}). "
            "Check the name and the network, and set HF_TOKEN for a gated data set."
        ) from None
