"""Real S3, PostgreSQL and MLflow servers on loopback, each behind a relay that can cut it off."""

import json
import os
import shutil
import socket
import subprocess
import tempfile
import threading
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import requests

from tests.cluster.processes import clean_environment, free_ports, program, started, wait_for
from tests.conftest import ROOT

BUCKET = "results"
S3_SECRET = "s3-secret-7f3a9c1e55d2"


class Relay:
    """Passes connections on to a port. While it is cut, it drops them, those in use too."""

    def __init__(self, target):
        self.target, self.is_cut, self.dropped = target, False, 0
        self._open, self._trigger = set(), None
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=self._listener.accept()[:1], daemon=True).start()

    def _serve(self, client):
        with client, suppress(OSError):
            if self.is_cut:
                self.dropped += 1
                return
            with socket.create_connection(("127.0.0.1", self.target)) as server:
                for end in (client, server):
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self._open.add(client)
                answers = threading.Thread(target=self._copy, args=(server, client), daemon=True)
                answers.start()
                self._copy(client, server)
                answers.join()
                self._open.discard(client)

    def _copy(self, source, sink):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                if (trigger := self._trigger) and trigger in data:
                    self._cut_now()
                if self.is_cut:
                    break
                sink.sendall(data)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)

    def _drop(self, sockets):
        for end in sockets:
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def _cut_now(self):
        self.is_cut = True
        self._drop(list(self._open))

    @contextmanager
    def cut(self, at=None):
        """From now, or from when the text `at` is first sent."""
        self._trigger, self.dropped = at and at.encode(), 0
        if not at:
            self._cut_now()
        try:
            yield self
        finally:
            self._trigger, self.is_cut = None, False

    def close(self):
        self._drop([self._listener, *self._open])
        self._listener.close()


@dataclass
class Services:
    s3: Relay
    database: Relay
    mlflow: Relay
    environment: dict  # what a user of them sets
    bucket: object  # boto3's view of it, past the relay
    mlflow_url: str  # past the relay


def answers(url):
    with suppress(requests.RequestException):
        return requests.get(url, timeout=5).status_code < 500
    return False


@contextmanager
def running(folder):
    weed, initdb, postgres = program("weed"), program("initdb"), program("postgres")
    s3_port, database_port, mlflow_port, *spare = free_ports(10)
    credentials = {
        "AWS_ACCESS_KEY_ID": "tester",
        "AWS_SECRET_ACCESS_KEY": S3_SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
    }
    with ExitStack() as stack:
        s3, database, mlflow = relays = [Relay(port) for port in (s3_port, database_port, mlflow_port)]
        for relay in relays:
            stack.callback(relay.close)
        stack.callback(_remove_sockets, [s3_port, *spare])
        stack.enter_context(started(_seaweed(weed, folder, s3_port, spare), folder / "s3.log", cwd=folder))
        stack.enter_context(_postgres(initdb, postgres, folder, database_port))
        environment = {**credentials, "AWS_ENDPOINT_URL": s3.url, "MLFLOW_TRACKING_URI": mlflow.url}
        server = {
            "PGHOST": "127.0.0.1",
            "PGPORT": str(database.port),
            "PGUSER": "mlflow",
            "PGDATABASE": "postgres",
            "ARTIFACTS": f"s3://{BUCKET}/mlflow",
            "PORT": str(mlflow_port),
        }
        script, log = ROOT / "cluster" / "mlflow" / "serve.sh", folder / "mlflow.log"
        stack.enter_context(
            started(["sh", script], log, cwd=folder, env=clean_environment(**environment, **server))
        )
        bucket = _new_bucket(f"http://127.0.0.1:{s3_port}", folder / "s3.log")
        wait_for(lambda: answers(f"{mlflow.url}/health"), log.read_text)
        yield Services(s3, database, mlflow, environment, bucket, f"http://127.0.0.1:{mlflow_port}")


def _seaweed(weed, folder, s3_port, spare):
    keys = [{"accessKey": "tester", "secretKey": S3_SECRET}]
    identity = {"name": "tester", "credentials": keys, "actions": ["Admin", "Read", "Write", "List"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    names = [f"{part}.port{kind}" for part in ("master", "volume", "filer") for kind in ("", ".grpc")]
    return [
        weed,
        "server",
        f"-dir={folder}",
        "-ip=127.0.0.1",
        "-ip.bind=127.0.0.1",
        "-master.telemetry=false",
        "-master.raftHashicorp",
        "-master.electionTimeout=1s",
        "-master.volumeSizeLimitMB=256",
        "-volume.max=32",
        "-volume.minFreeSpace=0",
        "-s3",
        f"-s3.port={s3_port}",
        "-s3.port.iceberg=0",
        f"-s3.config={folder / 's3.json'}",
        *(f"-{name}={port}" for name, port in zip([*names, "s3.port.grpc"], spare, strict=True)),
    ]


def _remove_sockets(ports):
    for port in ports:
        for file in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
            file.unlink()


def _new_bucket(url, log):
    import boto3
    from botocore.exceptions import ClientError

    wait_for(lambda: answers(url), log.read_text)
    keys = {"aws_access_key_id": "tester", "aws_secret_access_key": S3_SECRET}
    bucket = boto3.resource("s3", endpoint_url=url, region_name="us-east-1", **keys).Bucket(BUCKET)

    def takes_objects():
        with suppress(ClientError):
            bucket.create()
        with suppress(ClientError):
            return bucket.put_object(Key="ready", Body=bytes(4096))

    wait_for(takes_objects, log.read_text)
    return bucket


@contextmanager
def _postgres(initdb, postgres, logs, port):
    # PostgreSQL refuses to run as root, and another user cannot enter pytest's folders.
    user = {"user": "nobody", "extra_groups": []} if os.geteuid() == 0 else {}
    with tempfile.TemporaryDirectory(prefix="bmc-postgres-") as folder:
        if user:
            shutil.chown(folder, "nobody")
        data, log = Path(folder, "data"), logs / "postgres.log"
        create = [
            initdb,
            "-D",
            data,
            "-U",
            "mlflow",
            "--auth=trust",
            "--no-sync",
            "--no-locale",
            "-E",
            "UTF8",
        ]
        subprocess.run(create, check=True, stdout=subprocess.DEVNULL, cwd=folder, **user)
        command = [postgres, "-D", data, "-p", port, "-h", "127.0.0.1", "-k", folder, "-F"]
        with started(command, log, cwd=folder, **user) as server:
            wait_for(lambda: "ready to accept connections" in log.read_text(), log.read_text)
            try:
                yield
            finally:
                server.send_signal(3)  # an immediate shutdown, which still frees its shared memory
                server.wait()
