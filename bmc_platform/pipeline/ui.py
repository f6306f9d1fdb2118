"""`bmc ui`: MLflow's pages, on loopback."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
import webbrowser
from contextlib import suppress

from bmc_platform.errors import StageError, UserError
from bmc_platform.pipeline import tracking
from bmc_platform.progress import say

HOST = "127.0.0.1"
SECONDS_TO_START = 180


def show(port: int, browser: bool) -> None:
    """Print the address of our runs. Without a server of the user's, be that server until Ctrl-C."""
    store = tracking.store_uri()
    if store.startswith(("http://", "https://")):
        _announce(tracking.without_credentials(store).rstrip("/"), browser)
        return
    try:
        socket.create_server((HOST, port)).close()
    except OSError as error:
        raise UserError(
            f"Cannot listen on port {port}: {os.strerror(error.errno or 0)}. Choose another --port."
        ) from None
    tracking.open_experiment()
    with tempfile.TemporaryFile("w+") as log:
        server = subprocess.Popen(
            [
                sys.executable,
                "-m",
                "mlflow",
                "server",
                f"--host={HOST}",
                f"--port={port}",
                "--workers=1",
                "--no-serve-artifacts",
            ],
            # The store's address may hold a password, and a command line is there for anyone to read.
            env={
                **os.environ,
                "MLFLOW_BACKEND_STORE_URI": store,
                "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
            },
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        try:
            if _answers(f"http://{HOST}:{port}/health", server):
                _announce(f"http://{HOST}:{port}", browser)
                say("Ctrl-C stops it.")
                server.wait()
            log.seek(0)
            raise StageError(f"MLflow's server stopped: {tracking.without_credentials(log.read())[-1000:]}")
        except KeyboardInterrupt:
            return
        finally:
            with suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)  # the group that we started
            server.wait()


def _answers(url: str, server: subprocess.Popen[bytes]) -> bool:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    deadline = time.monotonic() + SECONDS_TO_START
    while server.poll() is None and time.monotonic() < deadline:
        with suppress(OSError), direct.open(url, timeout=5):
            return True
        time.sleep(0.2)
    return False


def _announce(server: str, browser: bool) -> None:
    url = f"{server}/#/experiments/{tracking.open_experiment()[1]}/runs"
    print(url, flush=True)
    if browser and sys.stdout.isatty():
        webbrowser.open(url)
