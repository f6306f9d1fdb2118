"""The place that a stage writes to: reused if finished, resumed if begun, and never overwritten."""

import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from bmc_platform import locks, storage
from bmc_platform.errors import UserError
from bmc_platform.pipeline.inputs import Pinned
from bmc_platform.progress import say
from bmc_platform.storage import Manifest

CLAIM_FORMAT = 1


@dataclass(frozen=True)
class Output:
    uri: str
    is_file: bool

    def _own(self, name: str) -> str:
        return f"{self.uri}.{name}" if self.is_file else storage.join(self.uri, name)

    @property
    def work(self) -> str:
        return f"{self.uri}.work" if self.is_file else storage.join(self.uri, ".work")

    def work_for(self, key: str) -> str:
        return storage.join(self.work, key[:12])

    @property
    def claim(self) -> str:
        return self._own(storage.CLAIM)

    @property
    def lock(self) -> str:
        if self.is_file:
            return storage.join(storage.parent(self.uri), f".{storage.name(self.uri)}.lock")
        return storage.join(self.uri, ".lock")

    def holds_anything(self) -> bool:
        if self.is_file or not storage.exists(self.uri):
            return storage.exists(self.uri)
        return any(uri not in (self.claim, self.lock) for uri in storage.files(self.uri))


def finished(output: Output, stage: Pinned) -> Manifest | None:
    """This very stage's manifest, or None if it may run there. Anything else in its way is refused."""
    check_shape(output)
    # The claim goes only after the manifest has come, so reading in this order misses neither.
    claim = read_claim(output)
    if manifest := storage.read_manifest(output.uri):
        if manifest.key != stage.key:
            raise _changed(output, stage, vars(manifest), "a finished")
        return manifest
    if claim is None and output.holds_anything() and read_claim(output) is None:
        raise UserError(f"{output.uri} already holds something else. Choose another --out, or remove it.")
    if claim and claim["key"] != stage.key and output.holds_anything():
        raise _changed(output, stage, claim, "an unfinished")
    return None


def check_shape(output: Output) -> None:
    if storage.exists(output.uri) and storage.is_folder(output.uri) == output.is_file:
        found, wanted = ("folder", "file") if output.is_file else ("file", "folder")
        raise UserError(
            f"{output.uri} is a {found}, and this command writes a {wanted}. Choose another --out."
        )


def read_claim(output: Output) -> dict[str, Any] | None:
    try:
        claim = storage.read_json(output.claim)
    except (FileNotFoundError, NotADirectoryError):
        return None
    storage.check_format(output.claim, claim.get("format"), CLAIM_FORMAT)
    return claim


def claim(output: Output, kind: str, key: str, **details: Any) -> str:
    """Mark the output as begun. Gives an id that stays the same when the work is resumed."""
    earlier = read_claim(output)
    if earlier and earlier["key"] == key:
        return earlier["id"]
    if earlier and storage.files(output.work):
        say(f"The settings have changed, so this starts afresh. The earlier answers stay in {output.work}.")
    record = {"format": CLAIM_FORMAT, "kind": kind, "key": key, "id": uuid.uuid4().hex, **details}
    storage.write_json(output.claim, record)
    if output.is_file:
        storage.remove(f"{output.uri}.{storage.MANIFEST}")  # of an earlier file of this name
    return str(record["id"])


@contextmanager
def exclusively(output: Output, check_stop: Callable[[], None]) -> Iterator[None]:
    announce = cache(lambda: say(f"Waiting for another writer of {output.uri} to finish."))

    def on_wait() -> None:
        announce()
        check_stop()

    if storage.is_local(output.uri):
        try:
            Path(output.lock).parent.mkdir(parents=True, exist_ok=True)
            Path(output.lock).touch()
        except OSError as error:
            raise UserError(
                f"Cannot write to {output.uri}: {error.strerror}. Choose another --out."
            ) from None
    with locks.lock(output.lock, on_wait):
        yield


def release_if_empty(output: Output) -> None:
    """After a failure that stored nothing, leave the place free for a corrected command."""
    with suppress(OSError):
        if not output.holds_anything() and not storage.files(output.work):
            storage.remove(output.work)
            storage.remove(output.claim)


def remove_work(output: Output, key: str) -> None:
    """Rows that were paid for under other settings stay, in case those settings come back."""
    storage.remove(output.work_for(key))
    if not storage.files(output.work):
        storage.remove(output.work)


def _changed(output: Output, stage: Pinned, earlier: dict[str, Any], state: str) -> UserError:
    before = earlier.get("settings", {})
    changes = [
        f"the content of {name}" if name in stage.inputs else f"{name} was {before.get(name)}, now {value}"
        for name, value in stage.settings.result_settings().items()
        if (
            stage.inputs[name] != earlier.get("inputs", {}).get(name)
            if name in stage.inputs
            else value != before.get(name)
        )
    ]
    held = f"{state} `{earlier['kind']}` run"
    if earlier["kind"] == stage.kind:
        held += f" with other settings ({'; '.join(changes) or 'from another release'})"
    return UserError(f"{output.uri} holds {held}. Choose another --out, or remove it to start again.")
