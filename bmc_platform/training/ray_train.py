"""The training loop on Ray Train, which places the workers and replaces any that are lost."""

import gc
import math
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import ray
import ray.train
from ray.train.backend import Backend, BackendConfig
from ray.train.v2._internal import callbacks, constants
from ray.train.v2._internal.callbacks.user_callback import UserCallbackHandler
from ray.train.v2._internal.execution.controller import TrainController
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

from bmc_platform.errors import StageError, UserError
from bmc_platform.stage import Placement
from bmc_platform.training.config import MEMORY_CURES, Report, Run
from bmc_platform.training.cpu import ALLOCATOR_ENVIRONMENT

# On CPUs, each process that wakes holds up all of a worker's threads. So a longer run is polled less often.
FIRST_POLL_SECONDS, LAST_POLL_SECONDS, POLL_SHARE = 0.1, 1, 0.04
ABORT_SECONDS = 8
# Losses in a row with no progress between them. A fault that comes back so often is no accident.
FRUITLESS_ATTEMPTS = 4


def fit(run: Run, placement: Placement, report: Report, check_stop: Callable[[], None]) -> dict[str, Any]:
    """What `loop.train` returns on the first worker. `report` is called on the calling thread."""
    furthest, fruitless, started = -math.inf, 0, time.monotonic()
    with _running(run, placement) as (mailbox, controller, ended):
        while True:
            check_stop()
            pause = min(FIRST_POLL_SECONDS + POLL_SHARE * (time.monotonic() - started), LAST_POLL_SECONDS)
            has_ended = bool(ray.wait([ended], timeout=pause)[0])
            for kind, value in ray.get(mailbox.take.remote()):
                if kind == "result":
                    return value
                if kind == "fatal":
                    raise value
                if kind == "lost":
                    fruitless += 1
                    _give_up_if_hopeless(value, fruitless)
                    report("note", "A worker was lost. Starting again from the last checkpoint.")
                    continue
                if (reached := _progress(kind, value)) > furthest:
                    furthest, fruitless = reached, 0
                report(kind, value)
            if has_ended:
                error = ray.get(controller.get_training_failed_error.remote())
                raise StageError(f"Ray Train could not run the workers: {error}")


def _progress(kind: str, value: Any) -> float:
    """Rises through the reference pass, where it is minus the pairs left, and then with each step."""
    if kind == "reference":
        done, total = value
        return done - total
    return value["step"] if kind == "step" else -math.inf


def _give_up_if_hopeless(errors: str, fruitless: int) -> None:
    if "running low on memory" in errors:
        raise UserError(f"Out of memory: Ray ended a training worker to protect its node. {MEMORY_CURES}")
    if fruitless >= FRUITLESS_ATTEMPTS:
        raise StageError(
            f"Training failed {fruitless} times without getting further. The same command resumes it. "
            f"A worker that ends with no error has most often run out of memory. {MEMORY_CURES}\n{errors}"
        )


@contextmanager
def _running(run: Run, placement: Placement) -> Iterator[tuple[Any, Any, Any]]:
    class Mailbox:
        """Defined here so that it travels by value, and its process has nothing to import."""

        def __init__(self) -> None:
            self.events: list[tuple[str, Any]] = []

        def post(self, kind: str, value: Any) -> None:
            self.events.append((kind, value))

        def take(self) -> list[tuple[str, Any]]:
            events, self.events = self.events, []
            return events

    with ExitStack() as stack:
        mailbox = _start_beside_driver(Mailbox)
        stack.callback(ray.kill, mailbox)
        trainer = _Trainer(
            _work,
            train_loop_config={"run": run, "placement": placement, "mailbox": mailbox},
            backend_config=_BackendConfig(),
            scaling_config=_scaling(placement),
            run_config=ray.train.RunConfig(
                name=f"bmc-{uuid.uuid4().hex}",
                # Only the controller uses this, on this node. Checkpoints go to the run's own storage.
                storage_path=stack.enter_context(tempfile.TemporaryDirectory()),
                failure_config=ray.train.FailureConfig(max_failures=-1),
                callbacks=[_LossWatcher(mailbox)],
                worker_runtime_env={"env_vars": {} if placement.gpus else ALLOCATOR_ENVIRONMENT},
            ),
        )
        trainer.fit()
        stack.callback(_abort, trainer.controller)
        yield mailbox, trainer.controller, trainer.controller.run.remote()


def _start_beside_driver(actor: type, *, environment: dict[str, str] | None = None, **arguments: Any) -> Any:
    """On the one node whose loss would end the run anyway."""
    node = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
    options = {"runtime_env": {"env_vars": environment}} if environment else {}
    return ray.remote(num_cpus=0, label_selector=node, **options)(actor).remote(**arguments)


def _abort(controller: Any) -> None:
    """End the workers and free their resources. The controller answers by exiting."""
    with suppress(ray.exceptions.RayError):
        ray.get(controller.abort.remote(), timeout=ABORT_SECONDS)
    ray.kill(controller)


def _scaling(placement: Placement) -> Any:
    least = placement.workers if placement.min_workers is None else max(1, placement.min_workers)
    return ray.train.ScalingConfig(
        num_workers=(least, placement.workers) if least < placement.workers else placement.workers,
        use_gpu=bool(placement.gpus),
        resources_per_worker={"CPU": placement.cpus, **({"GPU": 1} if placement.gpus else {})},
        accelerator_type=placement.accelerator,
    )


class _Trainer(DataParallelTrainer):
    """Ray Train without the helper processes that we have no use for, each of which costs seconds at
    start-up. `fit` returns at once, so that the caller can follow the run and abort it from any thread."""

    controller: Any

    def _create_default_callbacks(self) -> list[Any]:
        return [
            callbacks.AcceleratorSetupCallback(self.backend_config, self.scaling_config),
            UserCallbackHandler(self.run_config.callbacks, self.train_run_context),
        ]

    def _initialize_and_run_controller(self, **arguments: Any) -> Any:
        environment = {
            constants.ENABLE_PREEMPTION_WATCHER_ENV_VAR: "0",
            constants.RAY_WARN_BLOCKING_GET_INSIDE_ASYNC_ENV_VAR: "0",
            **constants.get_env_vars_to_propagate(),
        }
        self.controller = _start_beside_driver(TrainController, environment=environment, **arguments)
        return ray.train.Result(metrics=None, checkpoint=None, error=None, path="")


class _Backend(Backend):
    """Workers form their own process group: TorchConfig's listens on every interface."""

    share_cuda_visible_devices = True  # NCCL's direct transfers need to see the node's other GPUs


class _BackendConfig(BackendConfig):
    backend_cls = _Backend


class _LossWatcher(ray.train.UserCallback):
    def __init__(self, mailbox: Any) -> None:
        self.mailbox = mailbox

    def after_exception(self, run_context: Any, worker_exceptions: dict[int, Exception]) -> None:
        errors = dict.fromkeys(map(str, worker_exceptions.values()))
        ray.get(self.mailbox.post.remote("lost", "\n".join(errors)))


def _work(config: dict[str, Any]) -> None:
    mailbox = config["mailbox"]
    try:
        _train(config["run"], config["placement"], mailbox.post.remote)
    except (UserError, StageError) as error:
        # Raised, it would make Ray Train start new workers to meet it again.
        ray.get(mailbox.post.remote("fatal", error))


def _train(run: Run, placement: Placement, post: Callable[[str, Any], Any]) -> None:
    gc.disable()  # importing makes a million objects that stay, and every collection would visit them
    import torch
    from ray.train.collective import broadcast_from_rank_zero

    from bmc_platform.training import cpu, loop, rendezvous

    gc.freeze()
    gc.enable()
    context = ray.train.get_context()
    rank, workers = context.get_world_rank(), context.get_world_size()
    torch.set_num_threads(placement.cpus)
    if placement.gpus:
        from ray.train.torch import get_device

        device = get_device()
        torch.cuda.set_device(device)
    else:
        device = torch.device("cpu")
        cpu.use_fastest_matmul()
    with ExitStack() as stack:
        if workers > 1:
            nodes = ray.util.placement_group_table(ray.util.get_current_placement_group())[
                "bundles_to_node_id"
            ]
            address = ray.util.get_node_ip_address() if len(set(nodes.values())) > 1 else None
            stack.enter_context(
                rendezvous.process_group(device, rank, workers, broadcast_from_rank_zero, address)
            )
        result = loop.train(run, device, post, neighbours=context.get_local_world_size())
    if rank == 0:
        ray.get(post("result", result))
