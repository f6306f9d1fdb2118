"""What the driver makes of a run's events: progress bars, tracked metrics and metrics.jsonl."""

import json
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

from bmc_platform import progress, storage
from bmc_platform.stage import StageContext
from bmc_platform.training import saving
from bmc_platform.training.config import Metrics

SECONDS_BETWEEN_WRITES = 5
SHOWN = ("loss", "margin")


def write_lines(uri: str, rows: Iterable[Any]) -> None:
    with saving.explained(uri):
        storage.write_text(uri, "".join(json.dumps(row) + "\n" for row in rows))


class Journal:
    """After a restart, steps since the last checkpoint come again and replace their earlier lines."""

    def __init__(self, context: StageContext, steps: int) -> None:
        self.context, self.steps = context, steps
        self.history: list[Metrics] = []
        self._bar = ExitStack()
        self._advance: Callable[..., None] = lambda *_: None
        self._scored = 0
        self._next_write = 0.0
        self._unwritten = False

    def report(self, event: str, value: Any) -> None:
        if event == "note":
            progress.say(f"{self.context.name}: {value}")
        elif event == "reference":
            self._follow_reference(*value)
        elif event == "start":
            self._start(value)
        else:
            self._record(value)
            self._advance(1, ", ".join(f"{name} {value[name]:.4g}" for name in SHOWN if name in value))
            if time.monotonic() >= self._next_write:
                self._write()

    def close(self) -> None:
        self._bar.close()
        if self._unwritten:
            self._write()

    def _follow_reference(self, done: int, total: int) -> None:
        if done:
            self._advance(done - self._scored)
        else:
            self._show(f"{self.context.name}: reference", total, "pair")
        self._scored = done

    def _start(self, history: list[Metrics]) -> None:
        self.history = []
        # A driver that was killed may not have tracked every step that the checkpoint holds.
        for metrics in history:
            self._record(metrics)
        self._show(self.context.name, self.steps, "step", done=len(history))

    def _record(self, metrics: Metrics) -> None:
        self.history.append(metrics)
        self._unwritten = True
        values = {name: value for name, value in metrics.items() if name != "step"}
        self.context.log_metrics(values, int(metrics["step"]))

    def _show(self, title: str, total: int, unit: str, done: int = 0) -> None:
        self._bar.close()
        self._advance = self._bar.enter_context(progress.bar(title, total, unit=unit, done=done))

    def _write(self) -> None:
        """Object stores cannot append. The pause grows with the file, so the cost stays a small share."""
        self._unwritten = False
        write_lines(storage.join(self.context.out, "metrics.jsonl"), self.history)
        self._next_write = time.monotonic() + SECONDS_BETWEEN_WRITES + len(self.history) / 1000
