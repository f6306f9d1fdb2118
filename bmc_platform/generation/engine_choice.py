"""Which engine runs a model."""

from collections.abc import Mapping
from importlib.util import find_spec

from bmc_platform.errors import UserError


def choose_engine(asked: str, vllm_options: Mapping[str, object], gpus: int) -> str:
    """`asked` is auto, vllm or transformers, and `gpus` is what each worker has."""
    if asked != "transformers" and gpus and find_spec("vllm"):
        return "vllm"
    if asked == "vllm" or vllm_options:
        raise UserError(
            "vLLM needs a GPU and bmc-platform[gpu]. To use transformers, leave out engine and vllm_options."
            if asked != "transformers"
            else "vllm_options is for the vllm engine: leave it out, or engine."
        )
    if gpus > 1:
        raise UserError("Only vLLM spreads a model over several GPUs. Use it, or gpus=1 and more workers.")
    return "transformers"
