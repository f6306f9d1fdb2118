"""The package as a user installs it: away from the checkout, from a wheel or a git URL."""

import json
import shutil
import subprocess
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.cluster.processes import clean_environment, program
from tests.conftest import ROOT

pytestmark = pytest.mark.slow

PACKAGES = {"bmc_platform": "bmc_platform", "evals": "evals", "jobs": "bmc_jobs"}
OFFLINE = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--disable-pip-version-check"]

FINDS_ITS_FILES = """
import json, bmc_platform, evals
from bmc_platform.pipeline.jobs import shipped_jobs
print(json.dumps([bmc_platform.__file__, evals.__file__, *map(str, shipped_jobs().values())]))
"""


def output(*command, cwd):
    environment = clean_environment()
    environment.pop("PYTHONPATH", None)
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture
def repository(tmp_path):
    """A git repository of the sources as they are now, so that building leaves nothing in ours."""
    folder, git = tmp_path / "source", program("git")
    for package in PACKAGES:
        shutil.copytree(ROOT / package, folder / package, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    author = ["-c", "user.name=Test", "-c", "user.email=test@example.invalid", "-c", "core.hooksPath=none"]
    for words in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Sources"]):
        output(git, *author, *words, cwd=folder)
    return folder


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_quickstart_runs_from_an_installed_package(source, repository, tiny_model, tmp_path):
    home = tmp_path / "environment"
    venv.create(home)
    site = Path(sysconfig.get_path("purelib", vars={"base": home}))
    # Our dependencies are borrowed. A path file does not bring in the editable install that lies there.
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    python, pip = home / "bin" / "python", ["-m", "pip"]
    expected = {
        Path(installed, file.relative_to(repository / package))
        for package, installed in PACKAGES.items()
        for file in (repository / package).rglob("*")
        if file.is_file() and file.suffix != ".md"
    }
    target = f"git+{repository.as_uri()}"
    if source == "wheel":
        output(python, *pip, "wheel", *OFFLINE, "--wheel-dir", "dist", repository, cwd=tmp_path)
        (target,) = (tmp_path / "dist").glob("*.whl")
    output(python, *pip, "install", *OFFLINE, "--ignore-installed", target, cwd=tmp_path)
    shutil.rmtree(repository)

    assert [name for name in expected if not (site / name).is_file()] == []
    found = json.loads(output(python, "-c", FINDS_ITS_FILES, cwd=tmp_path))
    assert all(Path(path).is_relative_to(site) for path in found)
    assert {Path(path).name for path in found[2:]} == {job.name for job in (ROOT / "jobs").glob("*.yaml")}

    small = [f"model={tiny_model}", "train.epochs=1", "bridge.max_tokens=8"]
    small += ["before.max_tokens=4", "after.max_tokens=4"]
    summary = json.loads(output(home / "bin" / "bmc", "run", "quickstart", *small, "--json", cwd=tmp_path))
    statuses = {stage["stage"]: stage["status"] for stage in summary["stages"]}
    assert [statuses[name] for name in ("bridge", "train", "before", "after")] == ["done"] * 4
    assert summary["out"] == str(tmp_path / "runs" / "quickstart")
