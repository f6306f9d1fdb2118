import pytest

from tests.cluster import servers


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
