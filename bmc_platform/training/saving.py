"""Writes that either finish or explain themselves."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

from bmc_platform import storage
from bmc_platform.errors import StageError


@contextmanager
def explained(uri: str) -> Iterator[None]:
    """Turn a failed write, most often a full disk, into one message. Restarting workers would not help."""
    try:
        yield
    except (OSError, RuntimeError, SafetensorError) as error:
        # torch.save hides the system's error behind one of its own.
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        raise StageError(
            f"Could not write {uri}: {cause}. Earlier checkpoints are intact. "
            "Free some space or restore the storage, then run the same command to resume."
        ) from None


@contextmanager
def folder(uri: str) -> Iterator[Path]:
    """A local folder to fill, which then replaces what is at `uri`."""
    with explained(uri):
        if not storage.is_local(uri):
            with tempfile.TemporaryDirectory() as spool:
                yield Path(spool)
                storage.remove(uri)
                storage.upload(Path(spool), uri)
            return
        target = Path(storage.absolute(uri))
        partial = target.with_name(f".{target.name}.partial")
        storage.remove(str(partial))
        partial.mkdir(parents=True)
        try:
            yield partial
            _flush(partial)
            storage.remove(uri)
            partial.rename(target)
        finally:
            shutil.rmtree(partial, ignore_errors=True)


def _flush(folder: Path) -> None:
    """Or a machine that lost power could keep the manifest, which is written next, and not these files."""
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.fsync(file.fileno())
