"""One writer at a time for a URI, across threads, processes and machines."""

import hashlib
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from bmc_platform import storage
from bmc_platform.errors import StageError
from bmc_platform.outages import http_status, patient

POLL_SECONDS = 0.2
RENEW_SECONDS = 5
LEASE_POLL_SECONDS = 1
LEASE_POLLS = 45  # that find it unchanged, before the holder is taken for dead
TAKEN = (409, 412)  # how stores say that the object exists, or is being created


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


@patient
def _read(uri: str) -> str | None:
    fs, path = storage.filesystem(uri, writing=True)
    try:
        return fs.cat_file(path).decode()
    except FileNotFoundError:
        return None


@patient
def _create(uri: str, content: str) -> bool:
    """Whether the object is ours, also when the answer to an earlier attempt was lost."""
    fs, path = storage.filesystem(uri, writing=True)
    try:
        fs.pipe_file(path, content.encode(), mode="create")
    except OSError as error:
        if not (isinstance(error, FileExistsError) or http_status(error) in TAKEN):
            raise
    return _read(uri) == content


def _acquire(uri: str, holder: str, on_wait: Callable[[], None]) -> None:
    # Silence is counted in polls: two machines' clocks may disagree, and an outage is not silence.
    seen, unchanged = None, 0
    while True:
        content = _read(uri)
        if content is None and _create(uri, holder):
            return
        seen, unchanged = content, unchanged + 1 if content == seen else 0
        if content and unchanged and unchanged % LEASE_POLLS == 0:
            # Of all who saw the holder die, one may replace it.
            claim = f"{uri}.{hashlib.sha256(f'{content} {unchanged}'.encode()).hexdigest()[:16]}"
            if _create(claim, holder):
                try:
                    if _read(uri) == content:
                        storage.write_text(uri, holder)
                        return
                finally:
                    storage.remove(claim)
        on_wait()
        time.sleep(LEASE_POLL_SECONDS)


@contextmanager
def _lease(uri: str, on_wait: Callable[[], None]) -> Iterator[None]:
    """Object stores have no locks, so the holder creates an object and keeps rewriting it."""
    holder = uuid.uuid4().hex
    _acquire(uri, holder, on_wait)
    released = threading.Event()

    def is_ours() -> bool:
        return (_read(uri) or "").startswith(holder)

    def renew() -> None:
        while not released.wait(RENEW_SECONDS):
            with suppress(StageError):  # the work meets the same outage, and reports it
                if is_ours():
                    storage.write_text(uri, f"{holder} {time.time()}")

    renewer = threading.Thread(target=renew, daemon=True)
    renewer.start()
    try:
        yield
    finally:
        released.set()
        renewer.join()
        if is_ours():
            storage.remove(uri)
