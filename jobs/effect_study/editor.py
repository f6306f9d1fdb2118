"""An editor that corrects a solution by rule, behind an OpenAI-compatible endpoint on loopback."""

import json
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from bmc_platform.data.diff import edit_distance
from bmc_platform.errors import UserError

from . import task

INSTRUCTION = "Question: {prompt}\nGuide: {chosen}\nCorrect this: {rejected}"
REQUEST = re.compile(INSTRUCTION.format(prompt="(.*?)", chosen="(.*?)", rejected="(.*)"), re.DOTALL)
LONGEST_REQUEST = 100_000


def correct(question: str, guide: str, attempt: str) -> str:
    """Each sentence becomes the right one that is closest to it. One that is missing comes from the guide."""
    written = _sentences(attempt)
    written += _sentences(guide)[len(written) :]
    corrected = []
    for (wordings, numbers), sentence in zip(task.read_question(question).lines(), written, strict=False):
        right = [wording.format(**numbers) for wording in wordings]
        distances = [edit_distance(_words(text), _words(sentence)) for text in right]
        corrected.append(right[distances.index(min(distances))])
    return " ".join(corrected)


def _sentences(text: str) -> list[str]:
    return re.findall(r"[^.\s][^.]*\.?", text)


def _words(text: str) -> list[str]:
    return re.findall(r"\w+|\S", text)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self) -> None:
        try:
            size = min(int(self.headers["Content-Length"]), LONGEST_REQUEST)
            asked = REQUEST.match(json.loads(self.rfile.read(size))["messages"][-1]["content"])
            # Bridging first checks that the endpoint answers at all, with a request of its own.
            text = correct(*asked.groups()) if asked else "Ready."
        except (ValueError, LookupError, TypeError):
            self.send_error(400, "Not a chat request about the study's task")
            return
        choice = {"index": 0, "message": {"role": "assistant", "content": text}, "finish_reason": "stop"}
        body = json.dumps({"object": "chat.completion", "model": "rules", "choices": [choice]}).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_: Any) -> None:
        """Thousands of requests would bury the job's progress."""


class _Server(ThreadingHTTPServer):
    request_queue_size = 128


@contextmanager
def serving(port: int) -> Iterator[str]:
    """Yields the endpoint's URL."""
    try:
        server = _Server(("127.0.0.1", port), _Handler)
    except (OSError, OverflowError) as error:
        raise UserError(f"The editor cannot listen on port {port} ({error}). Give another --port.") from None
    with server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1"
        finally:
            server.shutdown()
