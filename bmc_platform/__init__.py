"""Turn preference data into a better language model, and know that it is better."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from bmc_platform.errors import StageError, UserError
    from bmc_platform.pipeline.execution import run_stage
    from bmc_platform.pipeline.planning import plan_job
    from bmc_platform.pipeline.runner import run_job

__all__ = ["StageError", "UserError", "plan_job", "run_job", "run_stage"]

# Imported on first use: `bmc --help` and the training core must not pay for the pipeline.
_MODULES = {
    "StageError": "errors",
    "UserError": "errors",
    "plan_job": "pipeline.planning",
    "run_job": "pipeline.runner",
    "run_stage": "pipeline.execution",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
