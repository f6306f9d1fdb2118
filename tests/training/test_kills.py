"""`bmc train` as a process of its own, under SIGKILL and on a full disk."""

import json
import shlex
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from bmc_platform.training import checkpoints
from tests.support import tiny
from tests.training.support import assert_same_weights, weights_in
from tests.training.tracked import tracked_steps

pytestmark = pytest.mark.slow
BMC = str(Path(sys.executable).with_name("bmc"))
STEPS, EVERY = 90, 3


def command(model, data, out, *more):
    words = [BMC, "train", "--data", data, "--model", model, "--out", out, "--method", "dpo-mc", "--lr", 1e-4]
    return [*map(str, [*words, "--batch-size", 5, "--precision", "fp32", *more])]


def tree(process):
    return [process, *process.children(recursive=True)]


def signal_each(processes, action):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            getattr(process, action)()


@contextmanager
def started(words, log):
    with log.open("a") as file:
        process = psutil.Popen(words, stdout=file, stderr=file)
    try:
        yield process
    finally:
        if process.poll() is None:
            everyone = tree(process)
            signal_each(everyone, "suspend")
            signal_each(everyone, "kill")
            process.wait()


def saved_step(out):
    return max((int(uri.rpartition("-")[2]) for uri in checkpoints.complete(str(out))), default=0)


def freeze_workers(process, out, saving):
    """Let the run get further, then stop its workers in the middle of a save, or else of a step."""
    # The worker that outlived the last kill may complete one more checkpoint, but not two.
    goal, workers = saved_step(out) + 2 * EVERY, []
    while process.poll() is None:
        time.sleep(0.003 if workers else 0.03)
        if saved_step(out) < goal:
            continue
        workers = workers or [each for each in tree(process) if is_worker(each)]
        assert len(workers) == 2
        signal_each(workers, "suspend")
        while any(worker.status() != psutil.STATUS_STOPPED for worker in workers):
            time.sleep(0.001)
        if (out / "checkpoints" / f"step-{saved_step(out) + EVERY:06d}").exists() == saving:
            return workers
        signal_each(workers, "resume")
    pytest.fail("the run ended before it could be interrupted")


def is_worker(process):
    with suppress(psutil.NoSuchProcess):
        return "RayTrainWorker" in " ".join(process.cmdline())


def test_killed_workers_and_process_trees_end_with_the_unbroken_runs_weights(
    bmc, ray_cluster, tiny_model, pairs_file, tmp_path
):
    out, whole, log = tmp_path / "out", tmp_path / "whole", tmp_path / "log"
    flags = ("--workers", 2, "--max-steps", STEPS, "--checkpoint-every", EVERY)
    assert bmc(*command(tiny_model, pairs_file, whole, *flags)[1:]).status == 0
    words = command(tiny_model, pairs_file, out, *flags)

    with started(words, log) as process:
        for victim, saving in enumerate((False, True)):
            workers = freeze_workers(process, out, saving)
            workers[victim].kill()
            signal_each(workers, "resume")
        freeze_workers(process, out, saving=True)
    with started(words, log) as process:
        freeze_workers(process, out, saving=False)
    assert log.read_text().count("A worker was lost") == 2
    assert "Traceback" not in log.read_text()
    last = bmc(*words[1:])
    assert (last.status, "Resuming after step" in last.err) == (0, True)

    assert_same_weights(weights_in(out / "model"), weights_in(whole / "model"))
    lines, expected = (tiny.read_jsonl(folder / "metrics.jsonl") for folder in (out, whole))
    assert [(line["step"], line["loss"]) for line in lines] == [
        (line["step"], line["loss"]) for line in expected
    ]
    assert tracked_steps(out) == list(range(1, STEPS + 1))


def test_a_full_disk_is_one_message_and_the_run_resumes_once_there_is_room(tiny_model, pairs_file, tmp_path):
    own_mounts = ["unshare", "--map-root-user", "--mount"]
    disk = tmp_path / "disk"
    disk.mkdir()
    mount = f"mount -t tmpfs -o size=2m tmpfs {shlex.quote(str(disk))}"
    if not shutil.which("unshare") or subprocess.run([*own_mounts, "sh", "-c", mount]).returncode:
        pytest.skip("needs a mount namespace for a small disk")
    flags = ("--max-steps", 8, "--checkpoint-every", 1, "--keep-checkpoints", 8)
    train = shlex.join(command(tiny_model, pairs_file, "disk/out", *flags))
    script = f"{mount}; {train} 2>first; echo $? >status; mount -o remount,size=20m disk; {train} --json"
    second = subprocess.run([*own_mounts, "sh", "-c", script], cwd=tmp_path, capture_output=True, text=True)
    first = (tmp_path / "first").read_text()
    assert (tmp_path / "status").read_text() == "1\n"
    assert "No space left on device. Earlier checkpoints are intact" in first
    assert "Traceback" not in first
    assert "Resuming after step" in second.stderr
    assert json.loads(second.stdout)["steps"] == 8
