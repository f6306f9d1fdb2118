"""What the raylet runs in place of a worker: `python -I -S fork_client.py SOCKET COMMAND...`.

It has the fork server run the command, and lives as long as that worker does.
"""

import json
import os
import socket
import sys
from contextlib import suppress

ACCEPTED = b"1"


def send(address: str, request: dict) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(address)
    connection.sendall(json.dumps(request).encode() + b"\n")
    return connection


def main() -> None:
    address, *command = sys.argv[1:]
    with suppress(OSError), send(address, {"command": command, "environment": dict(os.environ)}) as server:
        if server.recv(1) == ACCEPTED:
            server.recv(1)
            return
    os.execv(command[0], [*command, "--language=PYTHON"])  # the server declined, or has been killed


if __name__ == "__main__":
    main()
