import functools

import pytest

from bmc_platform.scoring import asking
from evals import sources
from evals.client import Endpoint
from tests.evaluation.support import Raw, endpoint
from tests.support.tiny import write_jsonl


@pytest.fixture
def data_dir(shared_data):
    return shared_data / "benchmarks"


@pytest.fixture
def quick_retries(monkeypatch):
    monkeypatch.setattr(asking, "Endpoint", functools.partial(Endpoint, backoff=0.001))


@pytest.fixture(autouse=True)
def origin(monkeypatch):
    """Every pinned origin moved to a loopback server, which has only the files that a test gives it."""
    with endpoint(files={f"/v1/{name}": Raw(404) for name in sources.origins()}) as server:
        for name, pin in sources.origins().items():
            monkeypatch.setitem(pin, "url", f"{server.url}/{name}")
        yield server


@pytest.fixture
def sums(tmp_path):
    """A user's own benchmark: item N asks for N + N."""
    rows = [{"question": f"Double {number}", "answer": 2 * number} for number in range(100)]
    return write_jsonl(tmp_path / "sums.jsonl", rows)
