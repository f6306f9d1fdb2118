"""Starting, failing, scaling and stopping, on a real Ray."""

import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace

import openai
import pytest
import ray
import requests
from ray import serve

from bmc_platform.errors import UserError
from bmc_platform.serving.app import served, serving
from bmc_platform.serving.listener import listen
from bmc_platform.serving.settings import ReplicaSettings
from bmc_platform.settings import ResourceSettings
from tests.serving.support import QUESTION, chat_ids, client_of, own_answer, wait_until

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def placement(ray_cluster):
    return ray_cluster(ResourceSettings(cpus=1, gpus=0))


def replicas():
    """The running replicas of the models that are served."""
    from ray.serve.context import _get_global_client

    return [
        replica
        for name, application in _get_global_client().get_serve_details()["applications"].items()
        for deployment in application["deployments"].values()
        for replica in deployment["replicas"]
        if name.startswith("bmc-") and replica["state"] == "RUNNING"
    ]


def ask(client, **options):
    defaults = {"model": "tiny", "messages": QUESTION, "max_tokens": 8, "temperature": 0}
    return client.chat.completions.create(**defaults | options)


def test_a_bad_model_fails_alone_and_nothing_is_left(placement, tiny_model, tmp_path):
    broken = shutil.copytree(tiny_model, tmp_path / "broken")
    (broken / "model.safetensors").write_bytes(b"not weights")

    def use(folder):
        with served({"tiny": str(folder)}, placement, template="instruction") as endpoint:
            return endpoint, ask(client_of(endpoint.url, endpoint.api_key))

    with ThreadPoolExecutor() as threads:
        bad, good = threads.submit(use, broken), threads.submit(use, tiny_model)
    with pytest.raises(UserError, match=r"^Cannot serve tiny\. Its weights do not load[^\n]*$"):
        bad.result()
    endpoint, reply = good.result()
    assert reply.usage.completion_tokens == 8
    wait_until(lambda: not serve.status().applications)
    with pytest.raises(openai.APIConnectionError):
        ask(client_of(endpoint.url, endpoint.api_key))


def test_requests_outlive_a_killed_worker_and_wake_a_released_one(placement, tiny_model):
    settings = ReplicaSettings(idle_seconds=1)
    with (
        listen("127.0.0.1", 0) as listener,
        serving(
            {"tiny": str(tiny_model)}, settings, replace(placement, workers=1), listener, None
        ) as endpoint,
        ThreadPoolExecutor(8) as clients,
    ):
        client = client_of(endpoint.url, "none")
        long = {"max_tokens": 600, "temperature": 1, "logit_bias": {"1": -100}}
        stream = ask(client, **long | {"max_tokens": 4000}, stream=True)
        next(stream)
        (victim,) = replicas()
        os.kill(victim["pid"], signal.SIGSTOP)  # so that none of these can finish before it dies
        answers = [clients.submit(ask, client, **long, seed=seed % 4) for seed in range(8)]
        wait_until(lambda: all(answer.running() for answer in answers))
        os.kill(victim["pid"], signal.SIGKILL)
        with pytest.raises(openai.APIError, match="not available"):
            list(stream)
        choices = [answer.result().choices for answer in answers]
        assert choices[:4] == choices[4:]

        # A worker is released only when it is idle, so these million tokens must go with their clients.
        endless = long | {"max_tokens": 4000, "n": 256}
        with ask(client, **endless, stream=True) as abandoned:
            next(abandoned)
        with pytest.raises(openai.APITimeoutError):
            ask(client, **endless, timeout=1)
        wait_until(lambda: not replicas())
        assert ask(client, **long, seed=0).choices == choices[0]
        for header in ({"Host": "example.com"}, {"Origin": "https://example.com"}, {"Origin": "null"}):
            with pytest.raises(openai.PermissionDeniedError):
                ask(client, extra_headers=header)


def test_the_command_serves_until_interrupted(tiny_model, model, tokenizer):
    command = [sys.executable, "-m", "bmc_platform", "serve", "--model", tiny_model, "--name", "tiny"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        [*command, "--port", "0"], env=os.environ | {"BMC_API_KEY": "s3cret"}, **pipes
    ) as server:
        try:
            url = server.stdout.readline().strip()
            assert url.startswith("http://127.0.0.1:"), server.stderr.read()
            answer = ask(client_of(url, "s3cret")).choices[0].message.content
            with pytest.raises(openai.AuthenticationError):
                ask(client_of(url, "other"))
        finally:
            server.send_signal(signal.SIGINT)
        _, said = server.communicate(timeout=120)
    assert answer == own_answer(model, tokenizer, chat_ids(tokenizer, QUESTION), 8)
    assert server.returncode == 0
    assert "s3cret" not in said
    assert "Traceback" not in said


def test_beside_a_rayservice_application(placement, tiny_model, monkeypatch):
    """`build_app` behind Serve's own proxy, and then `served` as on a cluster that is not ours."""
    from bmc_platform.pipeline import session
    from bmc_platform.serving.app import build_app

    monkeypatch.delenv("BMC_EMBEDDED_RAY", raising=False)
    monkeypatch.setenv("SERVICE_KEY", "s3cret")
    session.carry_secrets(["SERVICE_KEY"])
    with listen("127.0.0.1", 0) as free:
        port = free.getsockname()[1]
    with ExitStack() as stack:
        serve.shutdown()
        serve.start(http_options={"host": "127.0.0.1", "port": port})
        stack.callback(serve.shutdown)
        serve.run(build_app({"model": str(tiny_model), "name": "tiny", "api_key_env": "SERVICE_KEY"}))
        theirs = client_of(f"http://127.0.0.1:{port}/v1", "s3cret")
        with pytest.raises(openai.AuthenticationError):
            ask(theirs.with_options(api_key="other"))
        with served({"tiny": str(tiny_model)}, placement) as endpoint:
            ours = ask(client_of(endpoint.url, endpoint.api_key)).choices[0].message.content
            assert requests.get(f"http://127.0.0.1:{port}/-/routes").json() == {"/": "default"}
        assert list(serve.status().applications) == ["default"]
        assert "".join(chunk.choices[0].delta.content for chunk in ask(theirs, stream=True)) == ours

    with served({"tiny": str(tiny_model)}, placement):
        pass
    with pytest.raises(ValueError, match="SERVE_CONTROLLER"):
        ray.get_actor("SERVE_CONTROLLER_ACTOR", "serve")
