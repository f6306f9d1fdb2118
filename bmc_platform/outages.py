"""Wait out an object store that is briefly away, and explain one that refuses us."""

import errno
import functools
import os
import time
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeVar

from bmc_platform.errors import StageError, UserError

P = ParamSpec("P")
T = TypeVar("T")

PATIENCE_VARIABLE = "BMC_STORAGE_PATIENCE"
PATIENCE_SECONDS = 180

# Classes are named, not imported: each store's library is an optional extra.
OUTAGES = {
    "ConnectionError",
    "TimeoutError",
    "HTTPClientError",
    "ClientConnectionError",
    "ClientPayloadError",
    "IncompleteReadError",
    "HTTPIncompleteReadError",
    "TransportError",
}
REFUSALS = {"PermissionError", "NoCredentialsError", "PartialCredentialsError", "GoogleAuthError"}
SERVER_BUSY = {errno.EBUSY, getattr(errno, "EREMOTEIO", errno.EIO)}  # what s3fs makes of 503 and 500


def _classes(error: BaseException) -> set[str]:
    return {kind.__name__ for kind in type(error).__mro__}


def _s3_answer(error: BaseException) -> dict[str, Any]:
    response = getattr(error.__cause__, "response", None)
    return response if isinstance(response, dict) else {}


def http_status(error: BaseException) -> int:
    status = _s3_answer(error).get("ResponseMetadata", {}).get("HTTPStatusCode") or getattr(error, "code", 0)
    return status if isinstance(status, int) else 0


def _is_bad_bucket(error: BaseException) -> bool:
    code = _s3_answer(error).get("Error", {}).get("Code")
    return code in ("NoSuchBucket", "InvalidBucketName") or "ParamValidationError" in _classes(error)


def is_outage(error: BaseException) -> bool:
    return (
        bool(_classes(error) & OUTAGES)
        or getattr(error, "errno", None) in SERVER_BUSY
        or http_status(error) in (408, 429, 500, 502, 503, 504)
    )


def patiently(uri: str, operation: Callable[[], T]) -> T:
    """Run an operation on a remote `uri` that is safe to repeat, until the store answers."""
    from tenacity import RetryCallState, Retrying, retry_if_exception, stop_after_delay, wait_exponential

    from bmc_platform.progress import say

    patience = float(os.environ.get(PATIENCE_VARIABLE) or PATIENCE_SECONDS)

    def announce(state: RetryCallState) -> None:
        if state.attempt_number == 1:
            say(f"The store of {uri} is not answering. Trying again for up to {patience:.0f} s.")

    started = time.monotonic()
    try:
        return Retrying(
            retry=retry_if_exception(is_outage),
            wait=wait_exponential(multiplier=0.25, max=5),
            stop=stop_after_delay(patience),
            before_sleep=announce,
            reraise=True,
        )(operation)
    except Exception as error:
        if is_outage(error):
            raise StageError(
                f"The store of {uri} did not answer for {time.monotonic() - started:.0f} s "
                f"({type(error).__name__}). Check its endpoint and the network, then run the command "
                "again to resume."
            ) from error
        if _classes(error) & REFUSALS or http_status(error) in (401, 403):
            raise UserError(
                f"No access to {uri} ({error}). Set the store's credentials (AWS_ACCESS_KEY_ID and "
                "AWS_SECRET_ACCESS_KEY, or GOOGLE_APPLICATION_CREDENTIALS), or give this machine a role."
            ) from error
        if _is_bad_bucket(error):
            bucket = "/".join(uri.split("/")[:3])
            raise UserError(f"There is no bucket {bucket}. Check its name, or create it first.") from error
        raise


def patient(operation: Callable[Concatenate[str, P], T]) -> Callable[Concatenate[str, P], T]:
    """`patiently`, for a function whose first argument is a URI."""

    @functools.wraps(operation)
    def run(uri: str, /, *arguments: P.args, **options: P.kwargs) -> T:
        call = functools.partial(operation, uri, *arguments, **options)
        return patiently(uri, call) if "://" in uri else call()

    return run
