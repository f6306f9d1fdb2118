"""Benchmark files: from the user's folder, or downloaded once from a pinned origin and checked."""

import hashlib
import http.client
import urllib.request
import uuid
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import yaml
from fsspec.core import url_to_fs

from evals.errors import InputError

LARGEST_DOWNLOAD = 64 * 2**20
SILENT_SECONDS = 20


@cache
def origins() -> dict[str, dict[str, str]]:
    return yaml.safe_load(Path(__file__).with_name("origins.yaml").read_text())


def is_official(name: str, content: bytes) -> bool:
    return hashlib.sha256(content).hexdigest() == origins()[name]["sha256"]


@dataclass(frozen=True)
class Sources:
    cache: Path
    data_dir: str | None = None  # a folder or an fsspec URI

    def read(self, name: str) -> bytes:
        """A file of questions. With a data folder it must be there, so that nothing calls out by mistake."""
        if not self.data_dir:
            return self._downloaded(name)
        if (content := self._local(name)) is None:
            raise InputError(
                f"{self.data_dir} has no {name}. Give the folder that holds a folder for each benchmark, "
                "or leave it out to download the files."
            )
        return content

    def read_or_download(self, name: str) -> bytes:
        """A file that goes with a benchmark, and that a data folder need not have."""
        return self._local(name) or self._downloaded(name)

    def _local(self, name: str) -> bytes | None:
        if not self.data_dir:
            return None
        fs, folder = url_to_fs(self.data_dir)
        for path in (f"{folder}/{name}", f"{folder}/{name}.gz"):
            if fs.isfile(path):
                with fs.open(path, compression="infer") as file:
                    return file.read()
        return None

    def _downloaded(self, name: str) -> bytes:
        target, url = self.cache / name, origins()[name]["url"]
        if target.is_file() and is_official(name, content := target.read_bytes()):
            return content
        cure = f"Save the file as {name} in a folder, and give that folder as --data-dir."
        try:
            with urllib.request.urlopen(url, timeout=SILENT_SECONDS) as response:
                content = response.read(LARGEST_DOWNLOAD)
        except (OSError, http.client.HTTPException) as error:
            raise InputError(f"Could not download {url} ({error}). {cure}") from None
        if not is_official(name, content):
            raise InputError(f"What came from {url} does not have the pinned SHA-256. {cure}")
        target.parent.mkdir(parents=True, exist_ok=True)
        partial = target.with_name(uuid.uuid4().hex)
        partial.write_bytes(content)
        partial.replace(target)
        return content
