"""Completions that leave a Ray Dataset as they finish, and not when the slowest of their batch does."""

import json
import logging
import os
import queue
import threading
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, Protocol

import pyarrow as pa
import ray
from ray.data import ActorPoolStrategy, Dataset
from ray.exceptions import NodeDiedError, ObjectLostError, OutOfMemoryError, RayActorError

from bmc_platform.errors import StageError
from bmc_platform.generation import shards
from bmc_platform.generation.requests import Arrivals, Completion, Request
from bmc_platform.progress import say

SECONDS_BETWEEN_BLOCKS = 0.25
LOST = (RayActorError, NodeDiedError, ObjectLostError, OutOfMemoryError)

# `max_restarts` has no named parameter, and Ray's own vLLM stage passes its options in the same way.
warnings.filterwarnings("ignore", "`ray_remote_args(_fn)?` is deprecated")


class Writer(Protocol):
    """An engine within one actor."""

    def submit(self, request: Request) -> Future[Completion]: ...


def as_block(completions: Iterable[Completion]) -> pa.Table:
    """One row, which Ray Data can neither split nor give a schema that differs from the last."""
    return pa.table({"completions": [json.dumps([vars(completion) for completion in completions])]})


def from_block(block: pa.Table) -> list[Completion]:
    cells = block["completions"].to_pylist() if block.num_rows else []
    return [Completion(**fields) for cell in cells for fields in json.loads(cell)]


class Generate:
    """The actor. Each call feeds one shard to the writer, and several calls overlap to keep it busy.

    A call gives back as many completions as it fed requests, from any shard, so a slow row holds up none.
    """

    def __init__(self, uri: str, make_writer: Callable[[], Writer]) -> None:
        self._uri = uri
        self._writer = make_writer()
        self._finished: queue.SimpleQueue[Future[Completion]] = queue.SimpleQueue()
        # One call collects at a time, so each of the others stands for a whole shard of unfinished rows.
        self._collecting = threading.Lock()

    def __call__(self, spans: pa.Table) -> Iterator[pa.Table]:
        owed = 0
        for span in spans.to_pylist():
            for request in shards.read(self._uri, **span):
                self._writer.submit(request).add_done_callback(self._finished.put)
                owed += 1
        with self._collecting:
            while owed:
                ready = self._gather(owed)
                owed -= len(ready)
                yield as_block(future.result() for future in ready)

    def _gather(self, most: int) -> list[Future[Completion]]:
        """The next to finish and those soon after it, since every block costs the scheduler."""
        ready = [self._finished.get()]
        deadline = time.monotonic() + SECONDS_BETWEEN_BLOCKS
        with suppress(queue.Empty):
            while len(ready) < most:
                ready.append(self._finished.get(timeout=max(0, deadline - time.monotonic())))
        return ready


def of_spans(spans: list[shards.Span]) -> Dataset:
    dataset = ray.data.from_items(spans, override_num_blocks=len(spans))
    dataset.context.enable_progress_bars = False
    dataset.context.print_on_execution_start = False
    dataset.context.memory_usage_poll_interval_s = None  # it costs a thread for each overlapping call
    return dataset


def through_writers(
    uri: str,
    spans: list[shards.Span],
    make_writer: Callable[[], Writer],
    *,
    pool: tuple[int, int],
    overlap: int,
    **actor_options: Any,
) -> Arrivals:
    dataset = of_spans(spans)
    dataset.context.target_max_block_size = 1  # hold no block back to merge it with the next
    written = dataset.map_batches(
        Generate,
        fn_constructor_args=(uri, make_writer),
        batch_size=None,
        batch_format="pyarrow",
        compute=ActorPoolStrategy(
            min_size=pool[0],
            max_size=pool[1],
            max_concurrent_calls_per_actor=overlap,
            enable_true_multi_threading=True,
        ),
        # Ray would rerun whole shards, finished rows and all, and without end if a row exhausts memory.
        max_restarts=0,
        **actor_options,
    )
    return arrivals(written, from_block)


def arrivals(dataset: Dataset, read: Callable[[Any], list[Completion]]) -> Arrivals:
    """Run the dataset. Yields a few times a second, if only an empty list. Closing it ends the actors.

    It ends early when a worker is lost, and the caller asks again for what is missing.
    """
    if not os.environ.get("BMC_RAY_LOGS"):
        for handler in logging.getLogger("ray.data").handlers:
            handler.setLevel(logging.CRITICAL)  # a worker's failure gets one message, and no traceback
    inbox: queue.Queue[list[Completion] | BaseException | None] = queue.Queue()
    # Ray Data's public iterators block until there is output, and give no handle to stop the work with.
    executor = dataset._create_executor()
    bundles = dataset._build_bundle_iterator(executor)

    def collect() -> None:
        try:
            for bundle in bundles:
                for block in ray.get(list(bundle.block_refs)):
                    inbox.put(read(block))
            inbox.put(None)
        except BaseException as error:
            inbox.put(error)

    threading.Thread(target=collect, daemon=True).start()
    try:
        while True:
            try:
                arrived = inbox.get(timeout=SECONDS_BETWEEN_BLOCKS)
            except queue.Empty:
                arrived = []
            if arrived is None:
                return
            if isinstance(arrived, LOST) and not getattr(arrived, "actor_init_failed", False):
                say("A generation worker was lost, with its node or for lack of memory.")
                return
            if isinstance(arrived, BaseException):
                cause = str(arrived).strip().rpartition("\n")[2] or type(arrived).__name__
                raise StageError(
                    f"A generation worker failed: {cause.rstrip('.')}. The answers so far are saved; "
                    "BMC_RAY_LOGS=1 shows the workers' logs."
                ) from arrived
            yield arrived
    finally:
        executor.shutdown(force=True)
