"""Saving, pruning, resuming and exporting checkpoints."""

import errno
import json
import os
import resource
import shutil
import threading
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from bmc_platform import storage
from bmc_platform.errors import StageError, UserError
from bmc_platform.training import checkpoints, optimising, shards
from tests.training.support import assert_same_weights, curve, exported, make_run, train, train_until


def steps_kept(run):
    return [storage.name(uri) for uri in checkpoints.complete(run.out)]


def test_only_the_newest_are_kept(unbroken):
    assert storage.children(f"{unbroken[0].out}/checkpoints") == ["step-000004", "step-000005"]


def test_by_default_they_are_saved_by_the_clock(llama, tmp_path, monkeypatch):
    run = make_run(tmp_path, llama, steps=3)
    train(run)
    assert steps_kept(run) == []
    monkeypatch.setattr(optimising, "SECONDS_BETWEEN_CHECKPOINTS", 0)
    train(run)
    assert steps_kept(run) == ["step-000001", "step-000002"]


def test_a_resumed_run_is_the_unbroken_run_even_with_the_reference_cache_gone(unbroken, llama, tmp_path):
    run = make_run(tmp_path, llama, checkpoint_every=2)
    train_until(run, step=4)
    shutil.rmtree(run.cache)
    torn = Path(run.out, "checkpoints", "step-000003")
    torn.mkdir()
    (torn / "weights-0.pt").write_bytes(b"half a file")
    events = []
    result = train(run, report=lambda event, value: events.append((event, value)))
    assert [value["step"] for event, value in events if event == "step"] == [3, 4, 5]
    assert curve(result) == curve(unbroken[1])
    assert_same_weights(exported(run), exported(unbroken[0]))
    assert not torn.exists()


def test_lora_resumes_in_its_own_precision_from_an_object_store(llama, tmp_path):
    whole = make_run(tmp_path, llama, lora_rank=2, precision="bf16", checkpoint_every=2)
    remote = f"memory://{tmp_path.name}"
    places = {name: f"{remote}/{name}" for name in ("data", "tokenizer", "out", "cache")}
    storage.upload(Path(whole.data), places["data"])
    storage.upload(Path(whole.tokenizer), places["tokenizer"])
    broken = replace(whole, **places)
    train_until(broken, step=3)
    assert curve(train(replace(broken, precision=None))) == curve(train(whole))
    storage.download(broken.out, tmp_path / "fetched")
    assert_same_weights(exported(replace(whole, out=str(tmp_path / "fetched"))), exported(whole))


def test_a_write_that_fails_leaves_the_last_checkpoint_usable(unbroken, llama, tmp_path):
    run = make_run(tmp_path, llama, checkpoint_every=2, keep_checkpoints=1)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def refuse_large_files(event, value):
        if event == "step" and value["step"] == 4:
            resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))

    try:
        with pytest.raises(StageError, match=r"Could not write .*step-000004.*File too large"):
            train(run, report=refuse_large_files)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert steps_kept(run) == ["step-000002"]
    train(run)
    assert_same_weights(exported(run), exported(unbroken[0]))


def test_steps_go_on_while_a_checkpoint_is_flushed_and_its_failure_ends_the_run(llama, tmp_path, monkeypatch):
    run = make_run(tmp_path, llama, checkpoint_every=2, keep_checkpoints=1)
    last_step = threading.Event()

    def slow_and_then_full(descriptor):
        if Path(run.out, "checkpoints", "step-000004").exists():
            assert last_step.wait(120)
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", slow_and_then_full)
    with pytest.raises(StageError, match=r"Could not write .*step-000004.*No space"):
        train(run, report=lambda event, value: event == "step" and value["step"] == 5 and last_step.set())
    assert steps_kept(run) == ["step-000002"]


@pytest.fixture
def copied(unbroken, tmp_path):
    shutil.copytree(unbroken[0].out, tmp_path / "out")
    return replace(unbroken[0], out=str(tmp_path / "out")), tmp_path / "out/checkpoints/step-000005"


def test_another_runs_checkpoint_is_not_continued(copied):
    with pytest.raises(UserError, match="other settings"):
        train(replace(copied[0], key="another"))


@pytest.mark.parametrize(
    ("name", "size"), [("optimizer-0.pt", 5000), ("weights-0.pt", 0), ("checkpoint.json", 9)]
)
def test_a_damaged_checkpoint_is_named(copied, name, size):
    run, newest = copied
    os.truncate(newest / name, size)
    with pytest.raises(UserError, match="step-000005 is damaged"):
        train(run)


def test_a_newer_format_is_refused(copied):
    run, newest = copied
    (newest / checkpoints.RECORD).write_text(json.dumps({"format": checkpoints.FORMAT + 1}))
    with pytest.raises(UserError, match="Upgrade"):
        train(run)


@given(length=st.integers(1, 12), writers=st.integers(1, 5), readers=st.integers(1, 5))
def test_any_number_of_workers_reads_what_any_other_wrote(tmp_path_factory, length, writers, readers):
    prefix = str(tmp_path_factory.getbasetemp() / "shard")
    whole = torch.arange(2.0 * length).reshape(length, 2)

    def part(rank, workers):
        return [*whole.chunk(workers), *[whole[:0]] * workers][rank]

    for rank in range(writers):
        with open(shards.file_of(prefix, rank), "wb") as file:
            shards.write(file, {"weight": part(rank, writers)})
    for rank in range(readers):
        # A whole tensor stands in for a sharded one: it has the same length, and its start gets filled.
        target, expected = torch.full_like(whole, -1), part(rank, readers)
        shards.read_into(prefix, writers, {"weight": target}, rank, readers)
        assert torch.equal(target[: len(expected)], expected)


def test_what_a_dead_worker_began_to_upload_does_not_complete_a_checkpoint(unbroken, tmp_path, monkeypatch):
    run = replace(unbroken[0], out=str(tmp_path))
    folder = tmp_path / "checkpoints" / "step-000001"
    folder.mkdir(parents=True)
    for part in checkpoints.PARTS:
        (folder / shards.file_of(part, 1)).touch()
    monkeypatch.setattr(checkpoints.ranks, "world_size", lambda: 2)
    saver = checkpoints.Saver(run, {}, None, "fp32")
    saver.save([{"step": 1}])
    saver.close()
    saver.wait()
    assert (folder / shards.file_of("weights", 0)).exists()
    assert steps_kept(run) == []
