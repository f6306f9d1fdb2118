"""Progress and remarks on standard error, shared by stages that run side by side."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm import tqdm

# Without a terminal each refresh is a new line in someone's log.
SECONDS_BETWEEN_LOG_LINES = 15


def say(message: str) -> None:
    """One line of plain text that does not break the bars."""
    tqdm.write(message, file=sys.stderr)


@contextmanager
def bar(title: str, total: int | None, *, unit: str, done: int = 0) -> Iterator[Callable[..., None]]:
    """Show progress with the time left. Yields `advance(count=1, note="")`, safe on any thread."""
    on_terminal = sys.stderr.isatty()
    started = last_line = time.monotonic()
    position = done
    lock = threading.Lock()

    def advance(count: int = 1, note: str = "") -> None:
        nonlocal position, last_line
        with lock:
            position += count
            meter.set_postfix_str(note, refresh=False)
            meter.update(count)
            now = time.monotonic()
            if not on_terminal and (now - last_line > SECONDS_BETWEEN_LOG_LINES or position == total):
                last_line = now
                elapsed = now - started
                say(
                    tqdm.format_meter(
                        position, total, elapsed, 0, title, unit=unit, postfix=note, initial=done
                    )
                )

    with tqdm(
        desc=title, total=total, initial=done, unit=unit, file=sys.stderr, disable=not on_terminal
    ) as meter:
        yield advance
