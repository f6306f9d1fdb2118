"""A model's tokenizer, with the chat template that the user chose."""

import json
from pathlib import Path
from typing import Any

from bmc_platform import models, storage
from bmc_platform.errors import UserError

INSTRUCTION = "instruction"


def load_tokenizer(model: str, template: str | None = None, *, text: str | None = None) -> Any:
    """`save_pretrained` keeps the template, so whatever loads the trained model renders as training did.

    `text` is the template itself, for a worker that cannot read the driver's file.
    """
    source = text or (template_source(template) if template else None)
    folder = models.fetch(model, weights=False)

    from transformers import AutoTokenizer

    from bmc_platform.data.framing import frame_of

    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot load the tokenizer of {model}: {error}") from None
    if source:
        tokenizer.chat_template = source
    if not tokenizer.chat_template:
        raise UserError(
            f"{model} has no chat template, as is usual for a base model. "
            f"Pass --template {INSTRUCTION} for the Instruction/Response template, or a Jinja file."
        )
    tokenizer.template_name = f"the template '{template}'" if template else f"the template of {model}"
    frame_of(tokenizer)  # refuses a template that cannot work
    return tokenizer


def template_source(template: str) -> str:
    if template == INSTRUCTION:
        return Path(__file__).with_name("instruction.jinja").read_text()
    try:
        source = storage.read_text(template).replace("\r\n", "\n")
        if template.endswith(".json"):  # a tokenizer_config.json or chat_template.json
            source = json.loads(source)["chat_template"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(
            f"Cannot read the template {template} ({type(error).__name__}). "
            f"Give `{INSTRUCTION}`, a Jinja file, or a JSON file with a chat_template."
        ) from None
    if not (isinstance(source, str) and source.strip()):
        raise UserError(f"{template} does not hold one template. Give a Jinja file.")
    return source
