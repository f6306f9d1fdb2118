"""Storage on the local disk, and the URIs that it refuses."""

import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from bmc_platform import locks, storage
from bmc_platform.errors import UserError


def test_a_failed_write_leaves_the_earlier_file(tmp_path):
    uri = str(tmp_path / "a::b [1].json")
    storage.write_json(uri, {"kept": True})
    with pytest.raises(KeyboardInterrupt), storage.writer(uri) as file:
        file.write(b"half")
        raise KeyboardInterrupt
    assert storage.read_json(uri) == {"kept": True}
    assert storage.files(str(tmp_path)) == storage.files(uri) == [uri]


def test_a_link_or_a_pipe_is_written_through_and_not_replaced(tmp_path):
    link, pipe = tmp_path / "link", tmp_path / "pipe"
    link.symlink_to("real")
    storage.write_text(str(link), "text")
    assert link.is_symlink() and (tmp_path / "real").read_text() == "text"
    os.mkfifo(pipe)
    with ThreadPoolExecutor(1) as pool:
        received = pool.submit(pipe.read_text)
        storage.write_text(str(pipe), "text")
    assert pipe.is_fifo() and received.result() == "text"


def test_a_linked_folder_is_read_once_and_outlives_its_link(tmp_path):
    data = tmp_path / "data"
    for name in ("data/one.jsonl", "elsewhere/two.jsonl"):
        storage.write_text(str(tmp_path / name), "{}")
    (data / "more").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "elsewhere" / "back").symlink_to(data)
    assert storage.files(str(data)) == [f"{data}/more/two.jsonl", f"{data}/one.jsonl"]
    storage.remove(f"{data}/more")
    assert storage.children(str(data)) == ["one.jsonl"] and (tmp_path / "elsewhere" / "two.jsonl").exists()


@pytest.mark.parametrize(
    "uri",
    [
        "s3://id:hunter2@bucket/pairs.jsonl",
        "https://hunter2@127.0.0.1/pairs.jsonl",
        "https://127.0.0.1/pairs.jsonl?X-Amz-Expires=9&X-Amz-Signature=hunter2",
        "https://127.0.0.1/pairs.jsonl?token=hunter2",
    ],
)
def test_a_uri_that_holds_a_secret_is_refused_unsaid(bmc, uri, tiny_model, tmp_path):
    with pytest.raises(UserError):
        storage.absolute(uri)
    outcome = bmc("train", "--data", uri, "--model", tiny_model, "--out", tmp_path / "out")
    assert outcome.status == 2 and "cannot hold a password" in outcome.err and "hunter2" not in outcome.err


@pytest.mark.parametrize(
    "uri", ["abfs://box@account/a", "hf://datasets/org/set@main/a:b@c", "https://127.0.0.1:1/a?format=csv"]
)
def test_other_uris_pass(uri):
    assert storage.absolute(uri) == uri


def test_a_place_that_is_no_store_is_refused():
    with pytest.raises(UserError, match="Write s3://bucket/run"):
        storage.exists("s3:/bucket/run")
    with pytest.raises(UserError, match="web address"), locks.lock("https://127.0.0.1:1/run/.lock"):
        pass


@pytest.mark.parametrize(
    ("change", "message"), [({"format": 2}, "Upgrade bmc-platform"), ({"digets": ""}, "damaged")]
)
def test_a_manifest_that_cannot_be_read_whole_is_refused(tmp_path, change, message):
    manifest = storage.Manifest("train", "key", "digest", "today")
    storage.write_manifest(str(tmp_path), manifest)
    assert storage.read_manifest(str(tmp_path)) == manifest
    (tmp_path / storage.MANIFEST).write_text(json.dumps(vars(manifest) | change))
    with pytest.raises(UserError, match=message):
        storage.read_manifest(str(tmp_path))
