"""How workers find each other. On one node they meet in a file, and listen on loopback only."""

import os
import socket
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import Any

import psutil
import torch
import torch.distributed as dist

LOOPBACK = "127.0.0.1"
# The others wait this long for a worker that is still downloading a large model or uploading its shard.
PATIENCE = timedelta(hours=2)


@contextmanager
def process_group(
    device: torch.device,
    rank: int = 0,
    workers: int = 1,
    from_first: Callable[[Any], Any] = lambda value: value,
    address: str | None = None,
) -> Iterator[None]:
    """`from_first` gives every worker the first one's value. `address` is this node's, among several."""
    if interface := _interface_of(address or LOOPBACK):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        if not address:
            os.environ.setdefault("NCCL_SOCKET_IFNAME", interface)
    with ExitStack() as stack:
        store: dist.Store
        if address:
            store = _network_store(rank, workers, from_first, address)
        else:
            folder = from_first(None if rank else stack.enter_context(tempfile.TemporaryDirectory()))
            store = dist.FileStore(os.path.join(folder, "store"), workers)
        on_gpu = device.type == "cuda"
        dist.init_process_group(
            "nccl" if on_gpu else "gloo",
            store=store,
            rank=rank,
            world_size=workers,
            timeout=PATIENCE,
            device_id=device if on_gpu else None,
        )
        try:
            yield
        except BaseException:
            # With others, the group must outlive the error: closing it would wait for them, or fail them.
            if workers == 1:
                dist.destroy_process_group()
            raise
        dist.barrier()
        dist.destroy_process_group()


def _network_store(rank: int, workers: int, from_first: Callable[[Any], Any], address: str) -> dist.Store:
    if rank:
        host, port = from_first(None)
        return dist.TCPStore(host, port, workers, timeout=PATIENCE)
    # Left to itself, the store would listen on every interface.
    listener = socket.create_server(
        (address, 0), family=socket.AF_INET6 if ":" in address else socket.AF_INET
    )
    host, port = from_first(listener.getsockname()[:2])
    return dist.TCPStore(host, port, workers, True, PATIENCE, master_listen_fd=listener.detach())


def _interface_of(address: str) -> str | None:
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, entries in interfaces if any(e.address == address for e in entries)), None)
