"""`bmc ui`, and MLflow's compare view of a real job."""

import socket

import pytest
import requests
import yaml

from tests.cluster.processes import BMC, free_ports, is_alive, started, wait_for
from tests.support.tiny import write_jsonl

RIGHT = {"good.jsonl": 7, "poor.jsonl": 2}


@pytest.fixture
def job(bmc, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", tmp_path.name)
    write_jsonl(tmp_path / "sums.jsonl", [{"question": f"{n} + 1?", "answer": n + 1} for n in range(8)])
    for file, right in RIGHT.items():
        answers = [{"index": n, "response": f"The answer is {n + (n < right)}."} for n in range(8)]
        write_jsonl(tmp_path / file, answers)
    score = {"run": "eval", "benchmark": "./sums.jsonl", "sweep": {"responses": [f"./{f}" for f in RIGHT]}}
    (tmp_path / "two-models.yaml").write_text(yaml.safe_dump({"stages": {"score": score}}))
    assert bmc("run", "two-models.yaml", "--json").json["ok"]


@pytest.mark.slow
def test_a_jobs_stages_line_up_in_the_compare_view(browser, job, tmp_path):
    (port,) = free_ports(1)
    server, log, folder = f"http://127.0.0.1:{port}/", tmp_path / "ui.log", tmp_path / "elsewhere"
    folder.mkdir()
    with started([*BMC, "ui", "--port", port], log, cwd=folder) as ui:
        wait_for(lambda: "Ctrl-C" in log.read_text() or not is_alive(ui), log.read_text)
        page = browser.new_page(viewport={"width": 1400, "height": 2000})
        page.set_default_timeout(120_000)
        asked = []
        page.on("request", lambda request: asked.append(request.url))
        page.goto(log.read_text().split()[0])

        page.get_by_role("gridcell", name="two-models").get_by_role("button").click()
        for file in RIGHT:
            stage = page.get_by_role("row").filter(has=page.get_by_role("link", name=file))
            stage.get_by_role("checkbox", name="toggle row selection").check()
        page.screenshot(path=tmp_path / "runs.png")
        page.get_by_role("button", name="Compare", exact=True).click()

        page.get_by_role("link", name="sums/score").wait_for()
        page.screenshot(path=tmp_path / "compare.png", full_page=True)
        # The table is a grid of loose cells, so only their places say which row they are in.
        cells = [page.get_by_text(text, exact=True).last for text in ("sums/score", "87.5", "25")]
        heights = [cell.bounding_box()["y"] for cell in cells]
        assert max(heights) - min(heights) < 15
        page.close()

        assert all(url.startswith((server, f"blob:{server}", "data:")) for url in asked)
        assert requests.get(server, headers={"Host": "elsewhere.test"}, timeout=60).status_code == 403
        assert requests.get(f"{server}ajax-api/3.0/mlflow/assistant/config", timeout=60).status_code == 404
        assert not ui.children()
        ui.terminate()
        assert ui.wait(120) == 0
    assert len(log.read_text().splitlines()) == 2, log.read_text()
    assert not list(folder.iterdir())


def test_a_port_in_use_is_a_mistake(bmc):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = bmc("ui", "--port", taken.getsockname()[1])
    assert result.status == 2 and "another --port" in result.err
