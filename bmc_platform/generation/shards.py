"""Requests on their way to workers: one file in storage, of which each task reads a part.

Ray then holds only the parts' positions, so memory does not grow with the number of rows.
"""

import json
from collections.abc import Iterable
from itertools import islice

from bmc_platform import storage
from bmc_platform.generation.requests import Request

Span = dict[str, int]


def write(uri: str, requests: Iterable[Request], rows_per_shard: int) -> list[Span]:
    lines = (json.dumps(vars(request)) + "\n" for request in requests)
    spans = []
    with storage.writer(uri) as file:
        while shard := "".join(islice(lines, rows_per_shard)).encode():
            spans.append({"start": file.tell(), "end": file.tell() + len(shard)})
            file.write(shard)
    return spans


def read(uri: str, start: int, end: int) -> list[Request]:
    lines = storage.read_range(uri, int(start), int(end)).splitlines()
    return [Request(**json.loads(line)) for line in lines]
