"""Shared fixtures. Nothing heavy is imported here, so the training core's tests run without Ray."""

import json
import os
import shutil
import signal
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from bmc_platform.environment import stay_quiet
from tests.support import tiny

ROOT = Path(__file__).parent.parent
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_configure(config):
    home = tempfile.mkdtemp(prefix="bmc-home-")
    config.add_cleanup(lambda: shutil.rmtree(home, ignore_errors=True))
    for name in ("MLFLOW_TRACKING_URI", "RAY_ADDRESS", "OPENAI_API_KEY"):
        os.environ.pop(name, None)
    os.environ["BMC_HOME"] = home
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    os.environ["PATH"] += os.pathsep + str(ROOT / ".tools" / "bin")
    stay_quiet()
    # A shell's background jobs ignore Ctrl-C, and so would the commands that tests send it to.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA GPU")


@pytest.fixture(scope="session")
def shared_data():
    """Public data sets that the project may not ship."""
    folder = Path(os.environ.get("BMC_TEST_DATA", ROOT.parent / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("needs the public data sets: set BMC_TEST_DATA to their folder")
    return folder


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return tiny.make_model(tmp_path_factory.mktemp("tiny-model"))


@pytest.fixture(scope="session")
def pairs_file(tmp_path_factory):
    return tiny.write_jsonl(tmp_path_factory.mktemp("pairs") / "pairs.jsonl", tiny.sample_pairs(24))


@pytest.fixture(scope="session")
def smollm():
    """The folder of a small real model."""
    from bmc_platform import models
    from bmc_platform.errors import UserError

    try:
        return models.fetch(SMOLLM)
    except UserError:
        pytest.skip(f"needs {SMOLLM} from the hub")


@pytest.fixture(scope="session")
def ray_cluster():
    """The embedded Ray, started once in this process. Gives `place(settings) -> Placement`."""
    from bmc_platform.pipeline import session

    session.connect()
    yield session.place
    session.disconnect()


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)


@pytest.fixture(scope="session")
def bmc():
    """`bmc("train", "--data", path, ...)` in this process. Ask for `ray_cluster` too if it needs Ray."""
    from contextlib import redirect_stderr, redirect_stdout
    from io import StringIO

    from bmc_platform.cli.main import dispatch

    def run(*arguments):
        with redirect_stdout(StringIO()) as out, redirect_stderr(StringIO()) as err:
            status = dispatch([str(argument) for argument in arguments])
        return Outcome(status, out.getvalue(), err.getvalue())

    return run
