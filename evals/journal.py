"""Every answer and judgment, stored as it arrives, so that a resumed evaluation asks for none again."""

import hashlib
import json
from contextlib import suppress
from typing import Any

from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem

FORMAT = 1


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


class Journal:
    """One small file an entry, because an object store cannot append."""

    def __init__(self, uri: str) -> None:
        self._fs, folder = url_to_fs(uri, use_listings_cache=False)
        self._folder = f"{folder}/journal-{FORMAT}"

    def recall(self, keys: list[str]) -> dict[str, Any]:
        stored = {path.rpartition("/")[2]: path for path in self._fs.find(self._folder)}
        found = [key for key in keys if key in stored]
        # Unlike `cat`, this takes no brackets in a path for a pattern.
        contents = self._fs.cat_ranges([stored[key] for key in found], None, None, on_error="raise")
        entries = {}
        for key, content in zip(found, contents, strict=True):
            with suppress(ValueError):  # a file that a crash left half written is asked for again
                entries[key] = json.loads(content)
        return entries

    def record(self, key: str, entry: Any) -> None:
        if isinstance(self._fs, LocalFileSystem):
            self._fs.makedirs(self._folder, exist_ok=True)
        self._fs.pipe_file(f"{self._folder}/{key}", json.dumps(entry).encode())
