"""A scripted endpoint for faults and replays, and a way to run a stage with nothing around it."""

import gzip
import json
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from bmc_platform.scoring import stage
from bmc_platform.scoring.settings import EvalSettings
from bmc_platform.stage import StageContext

DROP = object()  # close the connection without a word


@dataclass
class Raw:
    status: int
    body: bytes = b"{}"
    headers: dict = field(default_factory=dict)


def error(status, message="no", code=None, **headers):
    body = json.dumps({"error": {"message": message, "code": code}}).encode()
    return Raw(status, body, {name.replace("_", "-"): value for name, value in headers.items()})


def chat(text, finish="stop", logprobs=None, prompt_tokens=9):
    choice = {"message": {"role": "assistant", "content": text}, "finish_reason": finish}
    if logprobs is not None:
        top = [{"token": token, "logprob": logprob} for token, logprob in logprobs.items()]
        choice["logprobs"] = {"content": [{"token": text, "top_logprobs": top}]}
    usage = {"prompt_tokens": prompt_tokens, "completion_tokens": len((text or "").split())}
    return {"choices": [choice], "usage": usage}


def asked(body):
    return next(message["content"] for message in body["messages"] if message["role"] == "user")


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        self.server.fetched.append(self.path)
        self.send(self.server.files.get(self.path, {"data": [{"id": "listed-model"}]}))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(body)
        self.server.keys.add(self.headers["Authorization"])
        self.send(self.server.script(body))

    def send(self, answer):
        if answer is DROP:
            self.close_connection = True
            return
        answer = chat(answer) if isinstance(answer, str) else answer
        answer = Raw(200, json.dumps(answer).encode()) if isinstance(answer, dict) else answer
        headers = {"Content-Type": "application/json", "Content-Length": len(answer.body)} | answer.headers
        with suppress(OSError):
            self.send_response(answer.status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(answer.body)

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 256

    def handle_error(self, request, client_address):
        pass  # a client that stops closes its connections in mid-request


@contextmanager
def endpoint(script=None, files=None):
    """`script(body)` gives text, a completion, a Raw response or DROP."""
    with Server(("127.0.0.1", 0), Handler) as server:
        server.script, server.files = script, files or {}
        server.requests, server.fetched, server.keys = [], [], set()
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def no_ray(settings):
    raise AssertionError("this must not start Ray")


def context_at(out, place=no_ray):
    return StageContext("test", "key", str(out), f"{out}/.work", f"{out}/.cache", place, lambda *_: None)


def evaluate(out, benchmark, context=None, **settings):
    """The result of one benchmark."""
    settings = {
        name: value if isinstance(value, int | float | dict) else str(value)
        for name, value in settings.items()
    }
    parsed = EvalSettings.parse({"benchmark": [str(benchmark)], **settings})
    (result,) = stage.run(parsed, context or context_at(out))["results"].values()
    return result


def oracle(shared_data, name):
    path = shared_data / "oracles" / name
    content = gzip.decompress(path.read_bytes()) if name.endswith(".gz") else path.read_bytes()
    return [json.loads(line) for line in content.splitlines()] if ".jsonl" in name else json.loads(content)
