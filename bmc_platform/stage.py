"""What the pipeline hands to a stage. A stage is `run(settings, context) -> summary`."""

import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from bmc_platform.errors import Stopped
from bmc_platform.settings import ResourceSettings

Summary = dict[str, Any]


@dataclass(frozen=True)
class Placement:
    """A stage's resource request, with its defaults filled in from the cluster."""

    workers: int
    min_workers: int | None  # None leaves it to the stage: all for training, one for a pool
    cpus: int  # for each worker, and the number of threads it should compute with
    gpus: int  # for each worker
    accelerator: str | None = None

    def actor_options(self) -> dict[str, Any]:
        """One worker's request, as keyword arguments of a Ray actor."""
        accelerator = {"accelerator_type": self.accelerator} if self.accelerator else {}
        return {"num_cpus": self.cpus, "num_gpus": self.gpus, **accelerator}


Place = Callable[[ResourceSettings], Placement]


@dataclass(frozen=True)
class StageContext:
    """Lives on the driver only: send its strings to workers, never the context itself."""

    name: str  # the stage's name, for progress and messages
    key: str  # identifies the result: the same key means the same settings and inputs
    out: str  # URI of the file or folder to write
    work: str  # URI of a folder for resumable state, removed once the stage has finished
    cache: str  # URI of a folder shared with other stages and runs
    place: Place  # starts or reaches Ray, and refuses a request that the cluster can never meet
    log_metrics: Callable[[Mapping[str, float], int], None]  # (metrics, step); a repeated step is ignored
    # The content digest or pinned revision of each input, by setting.
    inputs: Mapping[str, str] = field(default_factory=dict)
    stop: threading.Event = field(default_factory=threading.Event)

    def check_stop(self) -> None:
        if self.stop.is_set():
            raise Stopped
