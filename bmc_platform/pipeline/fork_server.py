"""The process that the embedded Ray's workers are forked from, so that each library is imported once.

Its standard input is a listening socket. A request names modules to import, or a worker to start.
It computes nothing, since a fork would lack the threads that a computation leaves.
"""

import argparse
import gc
import json
import os
import signal
import socket
import sys
from contextlib import suppress
from importlib import import_module

from bmc_platform.pipeline.fork_client import ACCEPTED

# Variables that count only when a process starts.
READ_AT_START = {"LD_PRELOAD", "LD_LIBRARY_PATH", "PYTHONPATH"}


def serve(listener: socket.socket) -> tuple[socket.socket, dict]:
    """Returns only in a fork, with the request that it is for."""
    while True:
        connection, _ = listener.accept()
        with connection.makefile() as lines:
            request = json.loads(lines.readline() or "{}")
        for module in request.get("import", []):
            with suppress(Exception):  # the worker that needs it reports the failure
                import_module(module)
        gc.freeze()  # or each fork's collections would walk these objects, and copy their pages
        if "command" in request and os.fork() == 0:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            return connection, request
        connection.close()


def become_worker(connection: socket.socket, command: list[str], environment: dict[str, str]) -> None:
    from ray._private.runtime_env.context import RuntimeEnvContext
    from ray._private.utils import update_envs
    from ray._private.workers import default_worker
    from ray._raylet import Config

    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--language")
    parser.add_argument("--serialized-runtime-env-context", dest="context", default="{}")
    setup, flags = parser.parse_known_args([word for word in command if word.startswith("--")])
    context = RuntimeEnvContext.deserialize(setup.context)
    os.environ.update(environment)
    update_envs(context.env_vars)
    is_plain = "--worker-type=" not in " ".join(flags) and not context.command_prefix
    if not is_plain or READ_AT_START & context.env_vars.keys():
        os._exit(0)  # the client starts it afresh
    connection.sendall(ACCEPTED)

    os.setpgid(0, 0)  # the raylet ends a worker's whole group
    gc.enable()
    Config.initialize("")  # reads the environment again
    for library, reseed in (("numpy.random", "seed"), ("torch.random", "seed")):
        if library in sys.modules:
            getattr(sys.modules[library], reseed)()
    sys.argv[1:] = flags
    _, worker = default_worker.initialize_default_worker(flags)
    worker.main_loop()


def main() -> None:
    listener = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # no zombies
    gc.disable()
    import_module("ray._private.workers.default_worker")
    with listener:
        connection, request = serve(listener)
    become_worker(connection, **request)


if __name__ == "__main__":
    main()
