"""A client of Ray's Jobs API.

Ray's own client has no time-outs, and lets RAY_ADDRESS override the address that it is given, which
could send one cluster's credentials to another.
"""

import ipaddress
import os
import re
import socket
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import requests

from bmc_platform.errors import StageError, UserError
from bmc_platform.pipeline.remote_settings import DashboardSettings

COLOUR = re.compile(r"\x1b\[[\d;]*m")
TIMEOUT_SECONDS = (10, 300)  # to connect, and to answer


class Unreachable(UserError):
    """The dashboard did not answer, which a dropped tunnel explains as well as a wrong address."""


def default_address() -> str | None:
    for name in ("RAY_API_SERVER_ADDRESS", "RAY_ADDRESS"):
        if os.environ.get(name, "").startswith(("http://", "https://")):
            return os.environ[name]
    return None


def read_token() -> str | None:
    """From the places where Ray looks, in its order."""
    if token := os.environ.get("RAY_AUTH_TOKEN", "").strip():
        return token
    named = os.environ.get("RAY_AUTH_TOKEN_PATH")
    try:
        return Path(named or "~/.ray/auth_token").expanduser().read_text().strip() or None
    except OSError as error:
        if named:
            raise UserError(f"Cannot read RAY_AUTH_TOKEN_PATH ({named}): {error.strerror}.") from None
        return None


def is_private(host: str) -> bool:
    """Whether every address of the host is on this machine or a private network."""
    found = socket.getaddrinfo(host, None)
    return not any(ipaddress.ip_address(address[0]).is_global for *_, address in found)


class JobsApi:
    def __init__(self, address: str) -> None:
        self.address = address = DashboardSettings.parse({"address": address}, as_flags=True).address or ""
        self._token = read_token()
        if self._token and not (self._token.isascii() and self._token.isprintable()):
            raise UserError("The Ray token is not one line of plain text. Check RAY_AUTH_TOKEN or its file.")
        self._http = requests.Session()
        parts = urlsplit(address)
        if parts.scheme == "http":
            self._http.trust_env = False  # a proxy would see the token
            try:
                private = is_private(parts.hostname or "")
            except OSError:
                raise self._unreachable("no such host") from None
            if not private:
                raise UserError(
                    f"{address} is plain HTTP across the internet, which would expose your token and keys. "
                    "Use https, or a tunnel: `ray dashboard FILE` or `kubectl port-forward`."
                )

    def _unreachable(self, reason: str) -> Unreachable:
        return Unreachable(
            f"No Ray dashboard answers at {self.address} ({reason}). Check the address, and that the "
            "tunnel (`ray dashboard FILE` or `kubectl port-forward`) is open."
        )

    def _send(self, method: str, path: str, token: str | None, **body: Any) -> requests.Response:
        def sign(request: requests.PreparedRequest) -> requests.PreparedRequest:
            if token:
                request.headers["Authorization"] = f"Bearer {token}"
            return request

        url = f"{self.address}/api/{path}"
        try:
            return self._http.request(
                method, url, auth=sign, timeout=TIMEOUT_SECONDS, allow_redirects=False, **body
            )
        except requests.RequestException as error:
            raise self._unreachable(type(error).__name__) from None

    def _call(self, method: str, path: str, missing: str | None = None, **body: Any) -> Any:
        response = self._send(method, path, self._token, **body)
        if response.status_code == 401 and self._token:  # a cluster without tokens refuses to be sent one
            response = self._send(method, path, None, **body)
        if response.status_code in (401, 403):
            raise UserError(
                f"The cluster at {self.address} {'refused your token' if self._token else 'needs a token'}. "
                "Put the cluster's token in RAY_AUTH_TOKEN, or in ~/.ray/auth_token."
            )
        if response.status_code == 404 and missing:
            raise UserError(missing)
        if response.status_code == 400 or response.status_code >= 500:
            reason = response.text.strip().rpartition("\n")[2][:300]
            raise StageError(f"The cluster at {self.address} failed ({response.status_code}): {reason}")
        if response.status_code != 200:
            raise self._unreachable(f"HTTP {response.status_code}")
        try:
            return response.json() if response.content else None
        except ValueError:
            raise self._unreachable("something else does") from None

    def ray_version(self) -> str:
        answer = self._call("GET", "version")
        if not (isinstance(answer, dict) and "ray_version" in answer):
            raise self._unreachable("something else does")
        return answer["ray_version"]

    def needs_token(self) -> bool:
        return self._send("GET", "version", None).status_code in (401, 403)

    def upload(self, name: str, content: bytes) -> str:
        """Store a package, which Ray drops after ten minutes unless a job uses it. Gives its URI."""
        self._call("PUT", f"packages/gcs/{name}", data=content)
        return f"gcs://{name}"

    def submit(
        self, job_id: str, entrypoint: str, runtime_env: dict[str, Any], labels: dict[str, str]
    ) -> None:
        request = {"entrypoint": entrypoint, "runtime_env": runtime_env, "metadata": labels}
        self._call("POST", "jobs/", json={"submission_id": job_id, **request})

    def _about(self, method: str, job_id: str, action: str = "") -> Any:
        missing = f"The cluster at {self.address} has no job {job_id}. Check the id and --address."
        return self._call(method, f"jobs/{job_id}{action}", missing)

    def details(self, job_id: str) -> dict[str, Any]:
        return self._about("GET", job_id)

    def logs(self, job_id: str) -> str:
        return COLOUR.sub("", self._about("GET", job_id, "/logs")["logs"])

    def stop(self, job_id: str) -> None:
        self._about("POST", job_id, "/stop")
