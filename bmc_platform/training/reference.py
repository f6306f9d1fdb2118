"""The reference's token log-probabilities: computed once, and shared by every run that needs the same.

The cache has one folder for each combination of weights, precision and token ids. Runs add files to it
for the pairs that it lacks, so an interrupted pass continues and a short run pays only for what it sees.
"""

import hashlib
import json
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import pyarrow as pa

from bmc_platform import locks, storage
from bmc_platform.errors import UserError
from bmc_platform.training import passes, ranks, saving
from bmc_platform.training.config import Report, Run
from bmc_platform.training.dataset import Dataset
from bmc_platform.training.loading import Compute, Loaded

FORMAT = 1  # part of each folder's name, so that no release reads another's
SECONDS_BETWEEN_SAVES = 120

LogProbs = dict[int, np.ndarray]


def attach(
    run: Run, data: Dataset, compute: Compute, load: Callable[[], Loaded], report: Report
) -> tuple[int, float]:
    """Give `data` the reference's values for every pair that the run sees.

    Returns how many were not cached, and the seconds that they took. `load` is called only if there are any.
    """
    identity = [run.reference_digest, compute.precision, compute.device.type, data.digest()]
    name = f"v{FORMAT}-{hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:32]}"
    folder = storage.join(run.cache, "reference", name)
    # Scored in the batches that training will use, the untrained policy gives exactly the same values.
    batches = [*data.training_batches(run.schedule), *data.validation_batches(run.schedule.batch_size)]
    batches.append(data.sampled(run.schedule, run.token_samples))

    def still_missing() -> list[list[int]]:
        data.references = ranks.from_first(_read(folder) if ranks.rank() == 0 else {})
        return list(_without(batches, data.references))

    if not still_missing():
        return 0, 0.0
    with _lock(f"{folder}.lock", report):
        if not (missing := still_missing()):
            return 0, 0.0
        loaded = load()
        started = time.monotonic()
        _compute(loaded, data, missing, folder, report)
        return sum(map(len, missing)), time.monotonic() - started


def _without(batches: list[list[int]], known: Iterable[int]) -> Iterator[list[int]]:
    seen = set(known)
    for batch in batches:
        if new := [position for position in batch if position not in seen]:
            seen.update(new)
            yield new


@contextmanager
def _lock(uri: str, report: Report) -> Iterator[None]:
    """The first worker holds it. It keeps telling the others to wait, so that they never time out."""
    told = False

    def keep_waiting() -> None:
        nonlocal told
        if not told:
            report("note", "Waiting for another run that is computing the same reference.")
        told = True
        ranks.from_first("wait")

    with ExitStack() as stack:
        if ranks.rank() == 0:
            try:
                stack.enter_context(locks.lock(uri, keep_waiting))
            except OSError as error:
                raise UserError(f"Cannot write to the cache: {error}. Choose another --cache.") from None
        while ranks.from_first("go") == "wait":
            pass
        yield


def _compute(loaded: Loaded, data: Dataset, batches: list[list[int]], folder: str, report: Report) -> None:
    done, total = 0, sum(map(len, batches))
    report("reference", (done, total))
    unsaved: LogProbs = {}
    saved_at = time.monotonic()
    for batch in batches:
        values = dict(zip(batch, passes.log_probs(loaded, data.examples(batch)), strict=True))
        if not all(np.isfinite(log_probs).all() for log_probs in values.values()):
            raise UserError(
                "The reference gives non-finite log-probabilities. Check its weights, or use fp32."
            )
        data.references.update(values)
        unsaved.update(values)
        done += len(batch)
        if done == total or time.monotonic() - saved_at > SECONDS_BETWEEN_SAVES:
            if ranks.rank() == 0:
                _write(folder, unsaved)
            unsaved, saved_at = {}, time.monotonic()
        report("reference", (done, total))


def _write(folder: str, values: LogProbs) -> None:
    table = pa.table({"position": list(values), "log_probs": list(values.values())})
    uri = storage.join(folder, f"{uuid.uuid4().hex}.arrow")
    with saving.explained(uri), storage.writer(uri) as file, pa.ipc.new_file(file, table.schema) as writer:
        writer.write_table(table)


def _read(folder: str) -> LogProbs:
    values: LogProbs = {}
    for name in storage.children(folder):
        if name.endswith(".arrow"):
            with storage.reader(storage.join(folder, name)) as file:
                content = file.read()
            try:
                table = pa.ipc.open_file(content).read_all()
            except pa.ArrowInvalid:
                continue  # the pairs of a damaged file are computed again
            values.update(zip(table["position"].to_pylist(), table["log_probs"].to_numpy(), strict=True))
    return values
