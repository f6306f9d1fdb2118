"""Tensors on disk, one file for each worker, readable by any other number of workers.

FSDP2 cuts every tensor along its first dimension as `torch.chunk` does, so the rows that a file holds
follow from the tensor's shape and the number of files.
"""

import math
from collections.abc import Mapping
from typing import IO

import torch
from torch.distributed.tensor import DTensor
from torch.utils.serialization import config

from bmc_platform import storage


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.detach()
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def file_of(prefix: str, rank: int) -> str:
    return f"{prefix}-{rank}.pt"


def write(file: IO[bytes], tensors: Mapping[str, torch.Tensor]) -> None:
    # Checksums would take longer than the writing, and torch does not check them in a mapped file.
    with config.patch({"save.compute_crc32": False}):  # type: ignore[attr-defined]
        torch.save({name: local_part(tensor) for name, tensor in tensors.items()}, file)


def read_into(
    prefix: str, writers: int, tensors: Mapping[str, torch.Tensor], rank: int, readers: int
) -> None:
    """Fill this reader's part of each tensor, fetching only the files that hold some of it."""
    for writer in range(writers):
        copies = []
        for name, tensor in tensors.items():
            stored, wanted = _rows(len(tensor), writer, writers), _rows(len(tensor), rank, readers)
            start, stop = max(stored.start, wanted.start), min(stored.stop, wanted.stop)
            if start < stop:
                target = local_part(tensor)[start - wanted.start : stop - wanted.start]
                copies.append((name, slice(start - stored.start, stop - stored.start), target))
        if copies:
            with storage.local_view(file_of(prefix, writer)) as path:
                shard = torch.load(path, map_location="cpu", mmap=True, weights_only=True)
                for name, rows, target in copies:
                    target.copy_(shard[name][rows])


def _rows(length: int, rank: int, workers: int) -> range:
    size = math.ceil(length / workers)
    return range(length)[rank * size : (rank + 1) * size]
