"""lm-eval's own tasks within `bmc eval`. They work on token ids, so they need the model's tokenizer here."""

from collections.abc import Iterator
from typing import Any

from transformers import AutoConfig, AutoTokenizer

from bmc_platform import models, storage
from bmc_platform.data.templates import load_tokenizer
from bmc_platform.errors import UserError
from bmc_platform.scoring.settings import EvalSettings
from evals import harness, names
from evals.asking import Asker, Model
from evals.harness_model import EndpointLM
from evals.results import Result


def results(settings: EvalSettings, asker: Asker, model: Model) -> Iterator[Result]:
    """Loads the tasks at once, and runs each when its result is asked for."""
    wanted = list(filter(names.is_harness_task, settings.benchmark))
    if remote := [name for name in wanted if not storage.is_local(name)]:
        raise UserError(f"lm-eval reads task files from this machine only. Copy {remote[0]} here.")
    tasks = harness.load(wanted, fewshot=settings.fewshot, max_tokens=settings.max_tokens)
    tokenizer, length = _tokenizer(settings, settings.tokenizer or model.name)
    return (
        harness.run(
            task,
            EndpointLM(asker, model, task.label, tokenizer, length, settings.seed),
            limit=settings.limit,
            chat=settings.chat,
        )
        for task in tasks
    )


def _tokenizer(settings: EvalSettings, reference: str) -> tuple[Any, int]:
    """The tokenizer, and the model's context in tokens."""
    try:
        folder = models.fetch(reference, weights=False)
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False).get_text_config()
    except (UserError, OSError, ValueError) as error:
        raise UserError(
            f"lm-eval's tasks need the model's tokenizer: name its hub id or folder with --tokenizer. {error}"
        ) from None
    length = getattr(config, "max_position_embeddings", None) or tokenizer.model_max_length
    return (load_tokenizer(reference, settings.template) if settings.chat else tokenizer), length
