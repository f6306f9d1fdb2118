"""Files, artefacts and manifests at a URI: a local path, or anything that fsspec reaches."""

import json
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import IO, Any

from bmc_platform.errors import UserError
from bmc_platform.outages import patient, patiently

MANIFEST_FORMAT = 1
MANIFEST = "manifest.json"
CLAIM = "started.json"  # says which stage an unfinished output belongs to
# A password or token before the host, or the signature of a shared link.
CREDENTIALS = re.compile(
    r"://[^/]*:[^/]*@|^https?://[^/]*@|[?&][\w-]*(sig|signature|token|key|secret|password)=", re.IGNORECASE
)


def is_local(uri: str) -> bool:
    return "://" not in uri or uri.startswith("file://")


def absolute(uri: str | Path) -> str:
    """A form that means the same in every working directory."""
    uri = str(uri)
    if re.match(r"(s3|gs|gcs):/", uri) and is_local(uri):
        raise UserError(f"{uri} lacks a slash. Write {uri.replace(':/', '://', 1)}.")
    if is_local(uri):
        return os.path.abspath(os.path.expanduser(uri.removeprefix("file://")))
    if CREDENTIALS.search(uri):
        raise UserError(
            "A URI is recorded with the results, so it cannot hold a password or a signature. "
            "Download the file first, or give the store's credentials in the environment."
        )
    return uri.rstrip("/")


def join(uri: str, *parts: str) -> str:
    return "/".join([uri.rstrip("/"), *parts])


def parent(uri: str) -> str:
    return absolute(uri).rpartition("/")[0] or "/"


def name(uri: str) -> str:
    return uri.rstrip("/").rpartition("/")[2]


def filesystem(uri: str, *, writing: bool = False) -> tuple[Any, str]:
    """The fsspec file system of a URI, and the path within it."""
    import fsspec

    location = absolute(uri)
    if is_local(uri):
        return fsspec.filesystem("file", auto_mkdir=True), location
    if writing and uri.startswith(("http://", "https://")):
        raise UserError(f"Cannot write to the web address {parent(uri)}. Give a folder, s3://... or gs://...")
    try:
        # Other processes write here too, so a remembered listing would go stale.
        return fsspec.url_to_fs(uri, use_listings_cache=False)
    except (ImportError, ValueError) as error:
        raise UserError(f"Cannot open {uri}: {error}. The s3 and gcs extras add those stores.") from None


@patient
def _kind(uri: str) -> str | None:
    """ "file", "directory" or None. The `isfile` and `isdir` of fsspec say no during an outage."""
    if is_local(uri):
        path = absolute(uri)
        return "directory" if os.path.isdir(path) else "file" if os.path.exists(path) else None
    fs, path = filesystem(uri)
    try:
        return fs.info(path)["type"]
    except FileNotFoundError:
        return None


def exists(uri: str) -> bool:
    return _kind(uri) is not None


def is_folder(uri: str) -> bool:
    return _kind(uri) == "directory"


@patient
def version(uri: str) -> str:
    """Changes whenever the file does."""
    fs, path = filesystem(uri)
    return fs.ukey(path)


@patient
def children(uri: str) -> list[str]:
    """The sorted names in a folder, and none if it does not exist."""
    fs, path = filesystem(uri)
    listed = fs.ls(path, detail=False) if is_folder(uri) else []
    return sorted({name(child) for child in listed if child.rstrip("/") != path})  # not its own marker


@patient
def files(uri: str) -> list[str]:
    """The sorted URIs of the files that a file name, a folder or a glob stands for."""
    fs, path = filesystem(uri)
    kind = _kind(uri)
    if kind == "file":
        found = [path]
    elif kind and is_local(uri):
        found = list(_walk(path))
    elif kind:
        listed = fs.find(path, detail=True).items()  # with the markers of empty folders
        found = [entry for entry, details in listed if details["type"] != "directory" and entry[-1] != "/"]
    else:
        found = [match for match in fs.glob(path) if _kind(fs.unstrip_protocol(match)) == "file"]
    return sorted(match if is_local(uri) else fs.unstrip_protocol(match) for match in found)


def _walk(top: str) -> Iterator[str]:
    """Through links too, but each folder once."""
    seen = set()
    for folder, subfolders, names in os.walk(top, onerror=_refuse_if_closed, followlinks=True):
        subfolders.sort()
        if (real := os.path.realpath(folder)) in seen:
            subfolders.clear()
        else:
            seen.add(real)
            yield from (os.path.join(folder, name) for name in names)


def _refuse_if_closed(error: OSError) -> None:
    if isinstance(error, PermissionError):
        raise UserError(f"Cannot read {error.filename}: {error.strerror}. Open it to this user, or move it.")


@patient
def remove(uri: str) -> None:
    """Remove a file or a folder, if it exists."""
    fs, path = filesystem(uri)
    kind = _kind(uri)
    if kind == "file" or (is_local(uri) and os.path.islink(path)):
        fs.rm_file(path)
    elif kind and is_local(uri):
        shutil.rmtree(path)
    elif kind:
        # `rm` would read the brackets in a name as a pattern.
        for entry, details in sorted(fs.find(path, withdirs=True, detail=True).items(), reverse=True):
            if details["type"] == "file":
                fs.rm_file(entry)
            elif "/" in entry:
                # In most stores a folder goes with its last file. The others need one of these.
                with suppress(OSError):
                    fs.rm_file(f"{entry}/")
                with suppress(OSError):
                    fs.rmdir(entry)


@patient
def reader(uri: str) -> IO[bytes]:
    fs, path = filesystem(uri)
    file = fs.open(path, "rb")
    if cache := getattr(file, "cache", None):
        # A remote file is fetched piece by piece, long after it was opened.
        fetch = cache.fetcher
        cache.fetcher = lambda start, end: patiently(uri, lambda: fetch(start, end))
    return file


@contextmanager
def writer(uri: str) -> Iterator[IO[bytes]]:
    """Write a file that appears whole or not at all."""
    if not is_local(uri):
        with tempfile.NamedTemporaryFile() as spool:
            yield spool.file
            spool.flush()
            upload(Path(spool.name), uri)
        return
    target = Path(absolute(uri))
    if target.is_fifo() or target.is_char_device():  # such as /dev/stdout, which must not be replaced
        with target.open("wb") as file:
            yield file
        return
    target = target.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


@patient
def read_range(uri: str, start: int, end: int) -> bytes:
    fs, path = filesystem(uri)
    return fs.cat_file(path, start=start, end=end)


def read_text(uri: str) -> str:
    with reader(uri) as file:
        return file.read().decode("utf-8-sig")


def write_text(uri: str, text: str) -> None:
    with writer(uri) as file:
        file.write(text.encode())


def read_json(uri: str) -> Any:
    return json.loads(read_text(uri))


def write_json(uri: str, value: Any) -> None:
    write_text(uri, json.dumps(value, indent=2) + "\n")


def upload(source: Path, uri: str) -> None:
    """Copy a local file to `uri`, or a local folder's content into it."""
    for file in sorted(source.rglob("*")) if source.is_dir() else [source]:
        if file.is_file():
            _put(uri if file == source else join(uri, file.relative_to(source).as_posix()), file)


@patient
def _put(uri: str, file: Path) -> None:
    fs, path = filesystem(uri, writing=True)
    fs.put_file(str(file), path)


def download(uri: str, target: Path) -> None:
    """Copy a file to `target`, or a folder's content into it."""
    root = filesystem(uri)[1]
    for file in files(uri) if exists(uri) else []:
        _get(file, target / filesystem(file)[1].removeprefix(root).lstrip("/"))


@patient
def _get(uri: str, file: Path) -> None:
    fs, path = filesystem(uri)
    file.parent.mkdir(parents=True, exist_ok=True)
    fs.get_file(path, str(file))


@contextmanager
def local_view(uri: str) -> Iterator[Path]:
    """A file or folder on this machine's disk: itself, or a temporary download."""
    if is_local(uri):
        yield Path(absolute(uri))
        return
    with tempfile.TemporaryDirectory() as folder:
        download(uri, Path(folder) / name(uri))
        yield Path(folder) / name(uri)


def home() -> Path:
    """This user's own folder: the MLflow store and downloads."""
    folder = Path(absolute(os.environ.get("BMC_HOME") or "~/.bmc"))
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(
            f"Cannot create {folder}: {error.strerror}. Set BMC_HOME to another folder."
        ) from None
    return folder


def check_format(what: str, found: object, known: int) -> None:
    """Refuse a stored format that this release cannot read whole."""
    if not isinstance(found, int) or found > known:
        raise UserError(
            f"{what} has format {found}, and this release reads up to {known}. Upgrade bmc-platform."
        )


@dataclass(frozen=True)
class Manifest:
    """Written last: an artefact is complete once it has one."""

    kind: str
    key: str
    digest: str
    created: str
    settings: dict[str, Any] = field(default_factory=dict)
    inputs: dict[str, str] = field(default_factory=dict)
    summary: dict[str, Any] = field(default_factory=dict)
    code: str = ""
    mlflow_run_id: str | None = None
    format: int = MANIFEST_FORMAT


def manifest_uri(uri: str) -> str:
    """A folder holds its manifest, and a file has it alongside."""
    return join(uri, MANIFEST) if is_folder(uri) else f"{uri}.{MANIFEST}"


def read_manifest(uri: str) -> Manifest | None:
    """The manifest of a finished artefact, or None for anything else."""
    location = manifest_uri(uri)
    if not (exists(location) and exists(uri)):
        return None
    try:
        stored = read_json(location)
    except ValueError as error:
        raise UserError(f"{location} is damaged ({error}). Restore it, or remove {uri}.") from None
    if not (isinstance(stored, dict) and {"format", "kind", "key"} <= stored.keys()):
        return None  # some other program's file of the same name
    check_format(location, stored["format"], MANIFEST_FORMAT)
    try:
        return Manifest(**stored)
    except TypeError:
        raise UserError(f"{location} is damaged (wrong fields). Restore it, or remove {uri}.") from None


def write_manifest(uri: str, manifest: Manifest) -> None:
    write_json(manifest_uri(uri), asdict(manifest))
