import signal
import subprocess

import pytest

from tests.bridging import server as editor
from tests.cluster import job, servers
from tests.cluster.processes import BMC, clean_environment


@pytest.fixture(scope="package", autouse=True)
def servers_end_with_a_terminated_run():
    """They have sessions of their own, so only their fixtures' teardown ends them."""
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    yield
    signal.signal(signal.SIGTERM, before)


@pytest.fixture(scope="package")
def running_services(tmp_path_factory):
    with servers.running(tmp_path_factory.mktemp("services")) as services:
        yield services


@pytest.fixture
def services(running_services, monkeypatch):
    """S3 and MLflow, with this process set up to use them."""
    from s3fs import S3FileSystem

    for name, value in running_services.environment.items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("AWS_SESSION_TOKEN", raising=False)
    S3FileSystem.clear_instance_cache()  # an instance keeps the credentials that it first saw
    return running_services


@pytest.fixture(scope="package")
def job_file(tmp_path_factory, tiny_model):
    with editor.serving(key=job.API_KEY) as server:
        yield job.write(tmp_path_factory.mktemp("job"), tiny_model, server.url)


@pytest.fixture(scope="package")
def unbroken(job_file, tmp_path_factory):
    """The job's results on one worker and a local disk, with nothing going wrong."""
    out = tmp_path_factory.mktemp("unbroken") / "out"
    environment = clean_environment(EDITOR_KEY=job.API_KEY)
    environment.pop("MLFLOW_TRACKING_URI", None)
    command = [*BMC, "run", job_file.with_name("unscored.yaml"), "--out", out]
    subprocess.run(command, env=environment, check=True)
    return job.results(str(out))
