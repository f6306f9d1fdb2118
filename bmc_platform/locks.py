"""One writer at a time for a URI, across threads, processes and machines."""

import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from bmc_platform import storage

POLL_SECONDS = 0.2
RENEW_SECONDS = 5
LEASE_SECONDS = 60


def lock(uri: str, on_wait: Callable[[], None] = lambda: None) -> AbstractContextManager[None]:
    """Hold the lock file at `uri`. `on_wait` is called again and again while someone else has it,
    and may raise to give up. A killed holder's lock frees itself."""
    return _file_lock(uri, on_wait) if storage.is_local(uri) else _lease(uri, on_wait)


@contextmanager
def _file_lock(uri: str, on_wait: Callable[[], None]) -> Iterator[None]:
    from filelock import FileLock, Timeout

    path = Path(storage.absolute(uri))
    path.parent.mkdir(parents=True, exist_ok=True)
    held = FileLock(path, thread_local=False)
    while True:
        try:
            held.acquire(timeout=POLL_SECONDS)
            break
        except Timeout:
            on_wait()
    try:
        yield
    finally:
        held.release()


@contextmanager
def _lease(uri: str, on_wait: Callable[[], None]) -> Iterator[None]:
    """Object stores have no locks, so the holder creates an object and keeps rewriting it."""
    fs, path = storage.filesystem(uri)
    seen, seen_at = None, time.monotonic()
    while True:
        try:
            fs.pipe_file(path, uuid.uuid4().bytes, mode="create")
            break
        except FileExistsError:
            pass
        with suppress(FileNotFoundError):
            # Timed on this machine's clock alone: two machines' clocks may disagree.
            if (content := fs.cat_file(path)) != seen:
                seen, seen_at = content, time.monotonic()
            elif time.monotonic() - seen_at > LEASE_SECONDS:
                fs.rm_file(path)
                continue
        on_wait()
        time.sleep(1)

    released = threading.Event()

    def renew() -> None:
        while not released.wait(RENEW_SECONDS):
            with suppress(Exception):  # an outage shorter than the lease does no harm
                fs.pipe_file(path, uuid.uuid4().bytes)

    renewer = threading.Thread(target=renew, daemon=True)
    renewer.start()
    try:
        yield
    finally:
        released.set()
        renewer.join()
        storage.remove(uri)
