import pytest

from tests.support import tiny


@pytest.fixture
def answers(tmp_path, monkeypatch):
    """A folder with four questions and two files of responses, which an eval scores without Ray."""
    tiny.write_jsonl(
        tmp_path / "sums.jsonl", [{"question": f"{n} + 1?", "answer": str(n + 1)} for n in range(4)]
    )
    for name, right in (("good", 3), ("poor", 1)):
        rows = [{"index": n, "response": f"The answer is {n + 1 if n < right else 99}."} for n in range(4)]
        tiny.write_jsonl(tmp_path / f"{name}.jsonl", rows)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def mlflow_client():
    from bmc_platform.pipeline import tracking

    return tracking.open_experiment()[0]
