"""The files in cluster/, held to Ray's and KubeRay's own schemas."""

import copy
import gzip
import json
from importlib.resources import files
from pkgutil import resolve_name

import jsonschema
import pytest
import yaml

from bmc_platform.pipeline import inventory, placement
from bmc_platform.serving.settings import ServeSettings
from bmc_platform.settings import ResourceSettings
from tests.conftest import ROOT

FOLDER = ROOT / "cluster"
LAUNCHERS = ["aws.yaml", "gcp.yaml"]
KUBERAY = ["raycluster", "rayjob", "rayservice"]


def read(name):
    return yaml.safe_load((FOLDER / name).read_text())


def closed(schema):
    """The schema with unknown keys forbidden wherever it lists the known ones."""
    if isinstance(schema, list):
        return [closed(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    schema = {key: closed(value) for key, value in schema.items()}
    if schema.get("type") == "object" and "properties" in schema:
        schema["additionalProperties"] = False
    return schema


def errors(document, schema):
    return [error.message for error in jsonschema.Draft7Validator(schema).iter_errors(document)]


@pytest.fixture(scope="module")
def kuberay_schemas(shared_data):
    def load(kind):
        with gzip.open(shared_data / "schemas" / f"ray.io_{kind}s.yaml.gz") as file:
            versions = yaml.load(file, yaml.CSafeLoader)["spec"]["versions"]
        return closed(next(item for item in versions if item["name"] == "v1")["schema"]["openAPIV3Schema"])

    return {kind: load(kind) for kind in KUBERAY}


def cluster_spec(kind):
    spec = read(f"kuberay/{kind}.yaml")["spec"]
    return spec.get("rayClusterSpec") or spec.get("rayClusterConfig") or spec


def test_every_manifest_is_checked_here():
    known = {*LAUNCHERS, *(f"kuberay/{kind}.yaml" for kind in KUBERAY)}
    known |= {"mlflow/compose.yaml", "mlflow/kubernetes.yaml"}
    assert {str(path.relative_to(FOLDER)) for path in FOLDER.rglob("*.yaml")} == known


@pytest.mark.parametrize("name", LAUNCHERS)
def test_launcher_file(name):
    from ray.autoscaler._private.util import prepare_config, validate_config

    config = read(name)
    schema = closed(json.loads((files("ray.autoscaler") / "ray-schema.json").read_text()))
    assert errors(config, schema) == []
    assert errors({**config, "provider": {**config["provider"], "regoin": "x"}}, schema)
    prepared = prepare_config(copy.deepcopy(config))
    validate_config(prepared)

    assert prepared["auth_mode"] == "token"
    assert "--dashboard-host=127.0.0.1" in prepared["head_start_ray_commands"][-1]
    assert "0.0.0.0" not in json.dumps(prepared) and "security_group" not in prepared["provider"]
    assert "pip install" not in json.dumps(prepared)
    head = prepared["available_node_types"].pop("head")
    assert head["resources"] == {"CPU": 0}
    assert name != "aws.yaml" or "IamInstanceProfile" in head["node_config"]
    assert {kind["min_workers"] for kind in prepared["available_node_types"].values()} == {0}
    assert (
        "spot"
        in json.dumps([kind["node_config"] for kind in config["available_node_types"].values()]).lower()
    )

    nodes = inventory.worker_types(config)
    assert placement.fit(ResourceSettings(), nodes).workers == 1
    assert placement.fit(ResourceSettings(accelerator="H100"), nodes).workers == 8


@pytest.mark.parametrize("kind", KUBERAY)
def test_kuberay_manifest_passes_its_schema(kind, kuberay_schemas):
    document = read(f"kuberay/{kind}.yaml")
    assert errors(document, kuberay_schemas[kind]) == []
    misspelt = json.loads(json.dumps(document).replace("envFrom", "envForm"))
    assert errors(misspelt, kuberay_schemas[kind])


@pytest.mark.parametrize("kind", KUBERAY)
def test_kuberay_cluster_is_private_and_scales_from_zero(kind):
    from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr

    spec = cluster_spec(kind)
    assert spec["authOptions"] == {"mode": "token"}
    text = (FOLDER / "kuberay" / f"{kind}.yaml").read_text()
    assert not any(
        word in text for word in ("LoadBalancer", "NodePort", "Ingress", "hostNetwork", "hostPort")
    )
    assert {group["minReplicas"] + group["replicas"] for group in spec["workerGroupSpecs"]} == {0}

    config = _derive_autoscaling_config_from_ray_cr(
        {"metadata": {"name": "a", "namespace": "b"}, "spec": spec}
    )
    small = inventory.worker_types(config)[0]
    assert (small.cpus, small.gpus, small.accelerator, small.most) == (14, 1, "L40S", 4)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_rayservice_names_our_application():
    from ray.serve.schema import ServeDeploySchema

    config = yaml.safe_load(read("kuberay/rayservice.yaml")["spec"]["serveConfigV2"])
    (application,) = ServeDeploySchema.model_validate(config).applications
    assert set(config["applications"][0]) <= set(type(application).model_fields)
    assert callable(resolve_name(application.import_path))
    assert ServeSettings.parse(application.args).workers == 4


def test_mlflow_pod_passes_the_pod_schema(kuberay_schemas):
    head = kuberay_schemas["raycluster"]["properties"]["spec"]["properties"]["headGroupSpec"]
    pods = next(yaml.safe_load_all((FOLDER / "mlflow" / "kubernetes.yaml").read_text()))
    assert errors(pods["spec"]["template"], head["properties"]["template"]) == []


def test_mlflow_is_private():
    _, service, policy = yaml.safe_load_all((FOLDER / "mlflow" / "kubernetes.yaml").read_text())
    assert service["spec"]["type"] == "ClusterIP"
    assert [list(source) for rule in policy["spec"]["ingress"] for source in rule["from"]] == [
        ["podSelector"]
    ]
    services = read("mlflow/compose.yaml")["services"]
    published = [port for service in services.values() for port in service.get("ports", [])]
    assert published == ["${PRIVATE_IP:-127.0.0.1}:5000:5000"]


def test_the_image_copies_what_the_package_is_built_from():
    import tomllib

    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    needed = {"pyproject.toml", project["project"]["readme"], *project["project"]["license-files"]}
    needed |= set(project["tool"]["setuptools"]["package-dir"].values())
    lines = (FOLDER / "Dockerfile").read_text().splitlines()
    assert {word for line in lines if line.startswith("COPY") for word in line.split()[1:-1]} == needed
    assert {f"!{name}" for name in needed} <= set((FOLDER / "Dockerfile.dockerignore").read_text().split())
