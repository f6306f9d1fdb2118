"""`bmc ui`: MLflow's pages, on loopback."""

import os
import socket
import sys
import threading
import warnings
import webbrowser
from contextlib import suppress

from bmc_platform import storage
from bmc_platform.errors import UserError
from bmc_platform.pipeline import tracking
from bmc_platform.progress import say

HOST = "127.0.0.1"


def show(port: int, browser: bool) -> None:
    """Print the address of our runs. Without a server of the user's, be that server until Ctrl-C."""
    store = tracking.store_uri()
    if store.startswith(("http://", "https://")):
        _announce(tracking.without_credentials(store).rstrip("/"), browser)
        return
    try:
        listener = socket.create_server((HOST, port))
    except OSError as error:
        raise UserError(
            f"Cannot listen on port {port}: {os.strerror(error.errno or 0)}. Choose another --port."
        ) from None
    with listener, suppress(KeyboardInterrupt):
        tracking.open_experiment()
        _serve(store, listener, browser)


def _serve(store: str, listener: socket.socket, browser: bool) -> None:
    """In this process, so that however it ends, no server stays behind."""
    warnings.simplefilter("ignore")  # MLflow's own deprecations, about which a user can do nothing
    import uvicorn  # first: MLflow checks a request's host and origin only if it finds a server loaded
    from mlflow.server import app, handlers

    handlers.initialize_backend_stores(store, store, (storage.home() / "mlruns").as_uri())
    _announce(f"http://{HOST}:{listener.getsockname()[1]}", browser)
    say("Ctrl-C stops it.")
    # The tracking pages alone. MLflow's ASGI application adds an assistant that runs commands.
    config = uvicorn.Config(app, interface="wsgi", log_level="error", timeout_graceful_shutdown=2)
    uvicorn.Server(config).run([listener])


def _announce(server: str, browser: bool) -> None:
    url = f"{server}/#/experiments/{tracking.open_experiment()[1]}/runs?workflowType=machine_learning"
    print(url, flush=True)
    if browser and sys.stdout.isatty():
        # Some browsers return only when they are closed, and would wait for a server that waits for them.
        threading.Thread(target=webbrowser.open, args=[url]).start()
