"""Where a submitted job starts on the cluster: it collects its credentials and becomes `bmc run`."""

import json
import os
import sys

from bmc_platform import storage
from bmc_platform.errors import UserError
from bmc_platform.pipeline.secrets import NAMES_VARIABLE

ENTRYPOINT = "exec python -m bmc_platform.pipeline.submitted"
LETTER_VARIABLE = "BMC_SUBMISSION"
LETTER_FORMAT = 1


def letter(arguments: list[str], values: dict[str, str]) -> bytes:
    """The command and its credentials, which are uploaded as a package that no listing shows."""
    return json.dumps({"format": LETTER_FORMAT, "arguments": arguments, "environment": values}).encode()


def _take_letter() -> dict:
    from ray._raylet import GcsClient

    store, key = GcsClient(address=os.environ["RAY_ADDRESS"]), os.environ[LETTER_VARIABLE].encode()
    content = store.internal_kv_get(key, None)
    if content is None:
        raise UserError("Ray dropped this job's credentials, as it waited over ten minutes. Submit it again.")
    store.internal_kv_del(key, False, None)
    opened = json.loads(content)
    storage.check_format("The submitted job", opened["format"], LETTER_FORMAT)
    return opened


def main() -> None:
    try:
        opened = _take_letter()
    except UserError as error:
        sys.exit(f"bmc: {error}")
    values = opened["environment"]
    if os.environ.get("MLFLOW_TRACKING_URI"):
        # The submitter's address of MLflow is most often a tunnel on their own machine.
        values.pop("MLFLOW_TRACKING_URI", None)
    environment = {**os.environ, **values, NAMES_VARIABLE: ",".join(values)}
    os.execve(sys.executable, [sys.executable, "-m", "bmc_platform", *opened["arguments"]], environment)


if __name__ == "__main__":
    main()
