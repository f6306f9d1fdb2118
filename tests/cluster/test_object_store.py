"""Storage and locks on a real S3 server that comes and goes."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from bmc_platform import locks, storage
from bmc_platform.errors import StageError, UserError
from tests.cluster.processes import wait_for

pytestmark = pytest.mark.slow


@pytest.fixture
def folder(services, monkeypatch, request):
    import fsspec.config

    # Without the client's own retries, every failure is ours to handle.
    once = {"config_kwargs": {"retries": {"total_max_attempts": 1}}}
    monkeypatch.setitem(fsspec.config.conf, "s3", once)
    monkeypatch.setattr("s3fs.S3FileSystem.retries", 1)
    return f"s3://{services.bucket.name}/{request.node.name}/train[seed=1]"


def test_every_operation_waits_out_an_outage(services, folder, tmp_path):
    content = random.Random(0).randbytes(300_000)
    (tmp_path / "up" / "deep").mkdir(parents=True)
    (tmp_path / "up" / "deep" / "weights").write_bytes(content)
    weights = f"{folder}/deep/weights"

    def through_outage(operation, *arguments):
        with ThreadPoolExecutor(1) as pool:
            with services.s3.cut() as relay:
                result = pool.submit(operation, *arguments)
                wait_for(lambda: relay.dropped >= 2 or result.done(), "the store to be tried")
                assert not result.done()
            return result.result()

    through_outage(storage.upload, tmp_path / "up", folder)
    assert services.bucket.Object(weights.split("/", 3)[3]).get()["Body"].read() == content
    assert through_outage(storage.exists, weights)
    assert through_outage(storage.is_folder, folder)
    assert through_outage(storage.children, folder) == ["deep"]
    assert through_outage(storage.files, folder) == [weights]
    with storage.reader(weights) as file:
        assert through_outage(file.read) == content
    assert storage.read_range(weights, 10, 500) == content[10:500]
    through_outage(storage.download, folder, tmp_path / "down")
    assert (tmp_path / "down" / "deep" / "weights").read_bytes() == content
    through_outage(storage.remove, folder)
    assert storage.files(folder) == []
    assert not storage.exists(folder)


def test_the_marker_that_a_console_makes_for_a_folder_is_no_file(services, folder):
    services.bucket.put_object(Key=folder.split("/", 3)[3] + "/", Body=b"")
    storage.write_text(f"{folder}/pairs.jsonl", "{}")
    assert storage.files(folder) == [f"{folder}/pairs.jsonl"]
    assert storage.children(folder) == ["pairs.jsonl"]


def test_a_long_outage_is_an_error_and_never_a_missing_file(services, folder, monkeypatch):
    storage.write_text(f"{folder}/there", "yes")
    monkeypatch.setenv("BMC_STORAGE_PATIENCE", "0")
    with services.s3.cut():
        for ask in (storage.exists, storage.is_folder, storage.files, storage.read_manifest):
            with pytest.raises(StageError, match="did not answer"):
                ask(f"{folder}/there")


def test_wrong_credentials_name_the_cure(folder, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "not-the-secret")
    with pytest.raises(UserError, match="AWS_SECRET_ACCESS_KEY") as refusal:
        storage.write_text(f"{folder}/file", "text")
    assert "not-the-secret" not in str(refusal.value)


@pytest.mark.parametrize("bucket", ["s3://no-such-bucket", "s3://no bucket"])
def test_a_mistyped_bucket_is_named(bmc, services, tiny_model, pairs_file, bucket):
    words = ["--data", pairs_file, "--model", tiny_model, "--method", "dpo", "--out", f"{bucket}/run"]
    outcome = bmc("train", *words)
    assert (outcome.status, outcome.err.count("\n")) == (2, 1) and f"no bucket {bucket}." in outcome.err


def test_a_dead_holders_lock_goes_to_one_waiter_at_a_time(folder, monkeypatch):
    monkeypatch.setattr(locks, "LEASE_POLL_SECONDS", 0.02)
    monkeypatch.setattr(locks, "LEASE_POLLS", 60)
    monkeypatch.setattr(locks, "RENEW_SECONDS", 0.02)
    storage.write_text(f"{folder}/.lock", "a holder that was killed")
    storage.write_text(f"{folder}/count", "0")
    start = threading.Barrier(4)

    def add_one(_):
        start.wait()
        with locks.lock(f"{folder}/.lock"):
            storage.write_text(f"{folder}/count", str(int(storage.read_text(f"{folder}/count")) + 1))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(add_one, range(4)))
    assert storage.read_text(f"{folder}/count") == "4"
    assert storage.children(folder) == ["count"]
