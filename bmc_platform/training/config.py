"""Everything that a worker needs to know about a run, as plain data."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from bmc_platform.training.methods import SFT, LossConfig, Method, parse_method
from bmc_platform.training.schedule import Schedule

Metrics = dict[str, float]

MEMORY_CURES = (
    "Run the same command with a lower --token-budget, with --recompute, or on more --workers. "
    "Failing that, start a new run with a lower --max-length or with LoRA (--lora-rank 16)."
)

# What the first worker tells whoever watches the run, and the value that comes with it:
#   note       a sentence for the log
#   reference  (pairs scored, pairs to score) in the reference pass
#   start      the metrics of the steps that a checkpoint already holds
#   step       the metrics of a step
Event = Literal["note", "reference", "start", "step"]
Report = Callable[[Event, Any], None]


@dataclass(frozen=True)
class Blueprint:
    """What turns trained weights into a model folder. Every checkpoint stores it."""

    base: str  # the model that training started from, as `models.fetch` takes it
    lora_rank: int = 0
    lora_alpha: int = 0
    stop_ids: list[int] = field(default_factory=list)  # the tokens that end a turn under the template
    facts: dict[str, Any] = field(default_factory=dict)  # for the model card


@dataclass(frozen=True)
class Run:
    key: str  # only a run with the same key may continue this one's checkpoints
    blueprint: Blueprint
    method_name: str  # a preference method, or "sft"
    schedule: Schedule
    data: str  # URI of the prepared examples
    tokenizer: str  # URI of a folder
    out: str  # URI
    cache: str  # URI
    reference_digest: str  # identifies the reference's weights
    reference: str | None = None  # None: the base
    loss: LossConfig = field(default_factory=LossConfig)
    weight_decay: float = 0.0
    max_grad_norm: float = 1.0
    export_precision: str = "fp32"
    keep_checkpoints: int = 2
    token_samples: int = 0
    # None leaves each of these to the hardware, or to the length of the run.
    precision: str | None = None
    token_budget: int | None = None
    recompute: bool | None = None
    compile: bool | None = None
    checkpoint_every: int | None = None
    validate_every: int | None = None

    @property
    def method(self) -> Method:
        return SFT if self.method_name == "sft" else parse_method(self.method_name)
