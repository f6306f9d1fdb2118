"""MLflow: one run for one stage however often it restarts, written from the driver alone."""

import os
import re
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from typing import Any, TypeVar
from urllib.parse import urlsplit

from bmc_platform import locks, storage
from bmc_platform.errors import StageError, UserError
from bmc_platform.pipeline.stages import IMPORTING

Result = TypeVar("Result")
Labels = dict[str, Any]

FIRST_CONTACT_SECONDS = 5
OUTAGE_SECONDS = 600
HOPELESS = {"UNAUTHENTICATED", "PERMISSION_DENIED", "INVALID_PARAMETER_VALUE", "ENDPOINT_NOT_FOUND"}
LONGEST_VALUE = 5000
NOT_METRICS = ("step", "items_format")


def uses_server() -> bool:
    return bool(os.environ.get("MLFLOW_TRACKING_URI"))


def store_uri() -> str:
    return os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{storage.home() / 'mlflow.db'}"


def without_credentials(text: str) -> str:
    return re.sub(r"(?<=://)[^/\s]*@", "", text)


def open_experiment() -> tuple[Any, str]:
    """A client of the store, and the id of the experiment that our runs go into."""
    with IMPORTING:
        return _open_experiment(store_uri(), os.environ.get("MLFLOW_EXPERIMENT_NAME") or "bmc")


@cache
def _open_experiment(uri: str, name: str) -> tuple[Any, str]:
    # We retry for ourselves. MLflow's own retries would spend minutes on a mistyped address.
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    os.environ.setdefault("MLFLOW_LOGGING_LEVEL", "ERROR")
    os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
    from mlflow import MlflowClient

    def find() -> tuple[Any, str]:
        client = MlflowClient(uri)
        if (experiment := client.get_experiment_by_name(name)) is None:
            # Without a server, the default would be a folder in the current directory.
            artefacts = None if urlsplit(uri).scheme != "sqlite" else (storage.home() / "mlruns").as_uri()
            kind = {"mlflow.experimentKind": "custom_model_development"}
            return client, client.create_experiment(name, artefacts, kind)
        if experiment.lifecycle_stage == "deleted":
            client.restore_experiment(experiment.experiment_id)
        return client, experiment.experiment_id

    try:
        with locks.lock(str(storage.home() / ".mlflow.lock")):  # two first runs would both create the tables
            return _patiently(find, FIRST_CONTACT_SECONDS)
    except StageError as error:
        raise UserError(f"{error} Check MLFLOW_TRACKING_URI, or unset it to use the local store.") from None


def _patiently(call: Callable[[], Result], seconds: float = OUTAGE_SECONDS) -> Result:
    deadline = time.monotonic() + seconds
    while True:
        try:
            return call()
        except Exception as error:
            if getattr(error, "error_code", None) in HOPELESS or time.monotonic() > deadline:
                reason = f"MLflow at {store_uri()} failed: {error}"
                raise StageError(without_credentials(reason)[:400] + ".") from None
        time.sleep(1)


class Run:
    """Opened on first use, so that a mistake or a cached result never loads MLflow."""

    def __init__(
        self,
        name: str,
        identity: str,
        labels: Callable[[], tuple[Labels, Labels]],
        parent: "Run | None" = None,
    ) -> None:
        self.id: str | None = None
        self._name, self._identity, self._labels, self._parent = name, identity, labels, parent
        self._opening = threading.Lock()
        self._logged: dict[str, set[int]] = {}
        self._waiting: list[tuple[str, float, int, int]] = []
        self._queueing = threading.Lock()
        self._writer = ThreadPoolExecutor(1)  # so that an outage never holds up the work
        self._last_write: Future[None] | None = None

    def open(self) -> str:
        with self._opening:
            if self.id is None:
                self._client, experiment = open_experiment()
                parameters, tags = self._labels()
                tags |= {"mlflow.parentRunId": self._parent.open()} if self._parent else {}
                self.id = _patiently(lambda: self._find_or_create(experiment, parameters, tags))
            return self.id

    def _find_or_create(self, experiment: str, parameters: Labels, tags: Labels) -> str:
        from mlflow.entities import Param, RunTag

        client = self._client
        found = client.search_runs([experiment], f"tags.`bmc.id` = '{self._identity}'", max_results=1)
        run = (
            found[0]
            if found
            else client.create_run(experiment, tags={"bmc.id": self._identity}, run_name=self._name)
        )
        run_id = run.info.run_id
        client.update_run(run_id, status="RUNNING")
        client.log_batch(
            run_id,
            params=[Param(*item) for item in _as_text(parameters) if item[0] not in run.data.params],
            tags=[RunTag(*item) for item in _as_text(tags)],
        )
        for key in run.data.metrics:
            self._logged[key] = {point.step for point in client.get_metric_history(run_id, key)}
        return run_id

    def log_metrics(self, metrics: Mapping[str, float], step: int) -> None:
        self.open()
        self._queue(_numbers(metrics), step)

    def _queue(self, numbers: Iterable[tuple[str, float]], step: int) -> Future[None]:
        with self._queueing:
            for key, value in numbers:
                if step not in (steps := self._logged.setdefault(key, set())):
                    steps.add(step)
                    self._waiting.append((key, value, int(time.time() * 1000), step))
            self._last_write = self._writer.submit(self._write)
            return self._last_write

    def _write(self) -> None:
        from mlflow.entities import Metric

        with self._queueing:
            points = [Metric(*point) for point in self._waiting]
        if points:
            _patiently(lambda: self._client.log_batch(self.id, metrics=points))
        with self._queueing:
            del self._waiting[: len(points)]

    def finish(self, summary: Mapping[str, Any], status: str = "FINISHED") -> None:
        """Record the summary, whose numbers become metrics: `gsm8k/score`, `statuses/accepted`."""
        run_id = self.open()
        numbers = [*_numbers({**summary, "results": None}), *_numbers(summary.get("results", {}))]
        self._queue([(key, value) for key, value in numbers if key not in self._logged], 0).result()
        _patiently(lambda: self._client.log_dict(run_id, dict(summary), "summary.json"))
        _patiently(lambda: self._client.set_terminated(run_id, status))
        self._writer.shutdown()

    def abandon(self, status: str) -> None:
        """Close the run if MLflow answers. The failure that led here is the one to report."""
        if self.id is not None:
            with suppress(Exception):
                if self._last_write is not None:
                    self._last_write.result(timeout=FIRST_CONTACT_SECONDS)
                self._client.set_terminated(self.id, status)
        self._writer.shutdown(wait=False, cancel_futures=True)


def _as_text(labels: Labels) -> Iterator[tuple[str, str]]:
    return ((key, str(value)[:LONGEST_VALUE]) for key, value in labels.items() if value is not None)


def _numbers(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    for key, value in values.items():
        name = prefix + (re.sub(r"[^\w-]", "_", str(key))[:100] or "_")
        if isinstance(value, Mapping) and key != "protocol":
            yield from _numbers(value, f"{name}/")
        elif key == "interval" and value:
            yield from zip((f"{prefix}low", f"{prefix}high"), value, strict=True)
        elif isinstance(value, int | float) and not isinstance(value, bool) and key not in NOT_METRICS:
            yield name, float(value)
