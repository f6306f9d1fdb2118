from dataclasses import astuple

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bmc_platform.errors import UserError
from bmc_platform.pipeline import inventory, placement, sharing
from bmc_platform.pipeline.placement import NodeType
from bmc_platform.settings import ResourceSettings

LAPTOP = [NodeType("this machine", 8, running=1, most=1, tickets=32)]
WORKSTATION = [NodeType("this machine", 32, 4, "A100", running=1, most=1, tickets=128)]
CLOUD = [
    NodeType("head", 0, running=1, most=1),
    NodeType("cpu", 16, most=2, most_of_all=4),
    NodeType("l4", 8, 1, "L4", most=4, most_of_all=4),
    NodeType("h100", 192, 8, "H100", most=2, most_of_all=4),
]


@pytest.mark.parametrize(
    ("nodes", "asked", "workers_cpus_gpus"),
    [
        (LAPTOP, {}, (1, 8, 0)),
        (LAPTOP, {"workers": 3}, (3, 2, 0)),
        (LAPTOP, {"workers": 12}, (12, 1, 0)),
        (WORKSTATION, {}, (4, 8, 1)),
        (WORKSTATION, {"gpus": 2}, (2, 16, 2)),
        (WORKSTATION, {"gpus": 0}, (1, 32, 0)),
        (CLOUD, {}, (1, 7, 1)),
        (CLOUD, {"accelerator": "H100"}, (8, 23, 1)),
        (CLOUD, {"gpus": 0, "workers": 4}, (4, 7, 0)),
        (CLOUD, {"gpus": 4}, (2, 95, 4)),
        (CLOUD, {"workers": 64, "min_workers": 2}, (18, 7, 1)),
        (CLOUD, {"min_workers": 3}, (3, 7, 1)),
    ],
)
def test_defaults(nodes, asked, workers_cpus_gpus):
    placed = placement.fit(ResourceSettings(**asked), nodes)
    assert (placed.workers, placed.cpus, placed.gpus) == workers_cpus_gpus


@pytest.mark.parametrize(
    ("nodes", "asked", "message"),
    [
        (LAPTOP, {"gpus": 1}, "a worker with 1 GPU"),
        (LAPTOP, {"cpus": 9}, r"9 CPUs.*this machine \(8 CPUs\)"),
        (LAPTOP, {"workers": 100}, "room for 32"),
        (LAPTOP, {"accelerator": "H100"}, "1 H100 GPU"),
        (WORKSTATION, {"workers": 5}, "room for 4"),
        (WORKSTATION, {"accelerator": "A100", "gpus": 0}, "gpus is 0"),
        (CLOUD, {"accelerator": "A100"}, r"l4 \(8 CPUs, 1 L4, up to 4\)"),
        (CLOUD, {"gpus": 16}, "16 GPUs"),
        (CLOUD, {"workers": 19}, "room for 18"),  # two large nodes and two small: four in all
    ],
)
def test_what_can_never_be_met_is_refused(nodes, asked, message):
    with pytest.raises(UserError, match=message):
        placement.fit(ResourceSettings(**asked), nodes)


@given(
    st.lists(st.tuples(st.integers(0, 9), st.integers(0, 4), st.integers(0, 3)), min_size=1, max_size=3),
    st.fixed_dictionaries(
        {"workers": st.integers(1, 9), "gpus": st.integers(0, 3)}, optional={"cpus": st.integers(1, 5)}
    ),
)
def test_a_request_is_granted_exactly_when_its_workers_can_be_seated(shapes, asked):
    def seats(cpus):
        seated = 0
        for free_cpus, free_gpus in [shape[:2] for shape in shapes for _ in range(shape[2])]:
            while free_cpus >= cpus and free_gpus >= asked["gpus"]:
                free_cpus, free_gpus, seated = free_cpus - cpus, free_gpus - asked["gpus"], seated + 1
        return seated

    nodes = [NodeType("node", cpus, gpus, most=most) for cpus, gpus, most in shapes]
    if seats(asked.get("cpus", 1)) < asked["workers"]:
        with pytest.raises(UserError):
            placement.fit(ResourceSettings(**asked), nodes)
    else:
        placed = placement.fit(ResourceSettings(**asked), nodes)
        assert seats(placed.cpus) >= placed.workers == asked["workers"]


def test_a_wait_says_what_it_is_for():
    placed = placement.fit(ResourceSettings(accelerator="H100", workers=16), CLOUD)
    one_up = inventory.combined(CLOUD[1:], [NodeType("worker", 192, 8, "H100", running=1, most=1)])
    assert placement.awaited(placed, one_up) == (
        "Waiting for the cluster to add nodes for 8 workers with 23 CPUs and 1 H100 GPU: "
        "h100 (192 CPUs, 8 H100, up to 2)."
    )
    assert placement.awaited(placement.fit(ResourceSettings(), one_up), one_up) is None
    assert "other work" in placement.held_by_others(placed, {"CPU": 100})
    assert placement.held_by_others(placed, {"CPU": 100, "GPU": 1}) is None


def test_nodes_that_no_autoscaler_owns_are_counted_too():
    up = [NodeType(name, 4, running=1, most=1) for name in ("head", "worker", "worker")]
    assert [astuple(node)[:6] for node in inventory.combined([], up)] == [
        ("head", 4, 0, None, 1, 1),
        ("worker", 4, 0, None, 2, 2),
    ]


def test_what_one_node_alone_sees_is_refused(tmp_path, monkeypatch):
    remote = {"output": "s3://bucket/run", "MLflow store": "http://mlflow:5000"}
    sharing.check(remote, several_nodes=True)
    local = {"output": str(tmp_path / "run"), "MLflow store": f"sqlite:///{tmp_path}/mlflow.db"}
    sharing.check(local, several_nodes=False)
    for what, cure in {"output": "s3://", "MLflow store": "MLFLOW_TRACKING_URI"}.items():
        with pytest.raises(UserError, match=f"The {what} .* one node's disk.*{cure}"):
            sharing.check({**remote, what: local[what]}, several_nodes=True)
    monkeypatch.setenv("BMC_SHARED_PATHS", f"/elsewhere:{tmp_path}")
    sharing.check(local, several_nodes=True)


def test_shipped_files_may_be_read_but_results_may_not_join_them(tmp_path):
    shipped = tmp_path / "working_dir_files" / "package"
    (shipped / "model").mkdir(parents=True)
    sharing.check({"model": str(shipped / "model")}, several_nodes=True)
    with pytest.raises(UserError, match="temporary copy"):
        sharing.check({"output": str(shipped / "runs" / "job")}, several_nodes=False)
