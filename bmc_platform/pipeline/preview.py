"""A dry run's look at the start of each data file, which finds a wrong file without a tokenizer."""

from typing import Any

from bmc_platform import storage
from bmc_platform.data import reading, sources
from bmc_platform.data.prepare import require_source
from bmc_platform.data.records import Tally
from bmc_platform.training.methods import parse_method


def check_first_row(kind: str, settings: Any) -> None:
    """Refuse a local file that a stage of this kind could not start on."""
    if not storage.is_local(settings.data) or sources.is_hub_dataset(settings.data):
        return
    settings = settings.model_copy(update={"exclude": None})  # it may be the output of a stage to come
    if kind == "sft":
        next(reading.read_conversations(settings, Tally()), None)
    elif kind == "versus":
        next(reading.read_requests(settings, Tally()), None)
    elif kind == "pairs" and settings.loser == "own":
        next(reading.read_questions(settings, Tally()), None)
    elif kind != "screen" and (pair := reading.first_pair(settings)) and kind == "train":
        require_source(pair, parse_method(settings.method).source, settings.data)
