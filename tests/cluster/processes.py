"""Starting programs for a test, and ending exactly those."""

import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

BMC = [sys.executable, "-m", "bmc_platform"]


def program(name):
    return shutil.which(name) or pytest.skip(f"needs {name} on PATH")


def free_ports(count):
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [held.getsockname()[1] for held in sockets]
    for held in sockets:
        held.close()
    return ports


def clean_environment(**extra):
    """Without the token of a Ray that this process runs, or anyone's cloud credentials."""
    dropped = ("BMC_EMBEDDED", "RAY_AUTH", "RAY_ENABLE_WINDOWS", "AWS_", "HF_TOKEN", "PG")
    kept = {name: value for name, value in os.environ.items() if not name.startswith(dropped)}
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    # The S3 client's own retries would hide short outages from ours.
    return {**kept, "PATH": path, "AWS_EC2_METADATA_DISABLED": "true", "AWS_MAX_ATTEMPTS": "1", **extra}


def wait_for(condition, what, seconds=600):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"Gave up waiting for {what() if callable(what) else what}"
        time.sleep(0.1)
    return value


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def kill_tree(root):
    with suppress(psutil.NoSuchProcess):
        family = [root, *root.children(recursive=True)]
        for process in family:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        wait_for(lambda: not any(map(is_alive, family)), "killed processes to go")


@contextmanager
def started(command, log, **options):
    """Run a program with its output in the file `log`, and end it and its descendants afterwards."""
    with open(log, "w") as output:
        options = {"stdout": output, "stderr": output, "stdin": subprocess.DEVNULL, **options}
        process = psutil.Popen([str(word) for word in command], start_new_session=True, **options)
    try:
        yield process
    finally:
        kill_tree(process)
        process.wait()
