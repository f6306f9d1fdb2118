"""Answers, saved as they arrive, so that a stage that was stopped pays for none of them twice.

An object store cannot append, so each save is a small file of its own that appears whole or not at all.
"""

import time
import uuid
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict

from bmc_platform import storage
from bmc_platform.generation.requests import Completion
from bmc_platform.progress import say

FORMAT = 1
SECONDS_BETWEEN_SAVES = 1.0
FILES_READ_AT_ONCE = 32


class Journal:
    def __init__(self, work: str) -> None:
        self._folder = storage.join(work, "answers")
        self._unsaved: list[Completion] = []
        self._last_save = 0.0

    def replay(self) -> Iterator[Completion]:
        names = [name for name in storage.children(self._folder) if name.endswith(".json")]
        with ThreadPoolExecutor(FILES_READ_AT_ONCE) as readers:
            for start in range(0, len(names), FILES_READ_AT_ONCE):
                for part in readers.map(self._read, names[start : start + FILES_READ_AT_ONCE]):
                    yield from part

    def add(self, completions: Iterable[Completion]) -> None:
        """Keep the answers. A fault is not kept, so the next run asks for its row again."""
        self._unsaved += (completion for completion in completions if not completion.fault)
        if time.monotonic() - self._last_save >= SECONDS_BETWEEN_SAVES:
            self.save()

    def save(self) -> None:
        if self._unsaved:
            part = {"format": FORMAT, "completions": [asdict(completion) for completion in self._unsaved]}
            storage.write_json(storage.join(self._folder, f"{uuid.uuid4().hex}.json"), part)
            self._unsaved = []
            self._last_save = time.monotonic()

    def close(self) -> None:
        self.save()

    def _read(self, name: str) -> list[Completion]:
        uri = storage.join(self._folder, name)
        try:
            part = storage.read_json(uri)
        except ValueError:
            say(f"{uri} is damaged, so its rows will be asked for again.")
            return []
        storage.check_format(uri, part.get("format"), FORMAT)
        return [Completion(**fields) for fields in part["completions"]]
