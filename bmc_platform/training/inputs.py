"""A run's inputs, checked and tokenized on the driver before any worker starts."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from bmc_platform import models, storage
from bmc_platform.data import prepare
from bmc_platform.errors import UserError
from bmc_platform.training import holdout, saving
from bmc_platform.training.dataset import EDITED, HELD_OUT, Dataset, read_table
from bmc_platform.training.methods import Source, parse_method
from bmc_platform.training.schedule import DEFAULT_BATCH
from bmc_platform.training.settings import LoopSettings, TrainSettings


@dataclass(frozen=True)
class Prepared:
    data: Dataset
    summary: dict[str, Any]
    validation_summary: dict[str, Any] | None

    def store(self, uri: str) -> None:
        table = self.data.table
        with (
            saving.explained(uri),
            storage.writer(uri) as file,
            pa.ipc.new_file(file, table.schema) as writer,
        ):
            writer.write_table(table)


def prepare_data(settings: LoopSettings, scratch: Path) -> Prepared:
    """One table of training and validation examples, mapped from files in `scratch`.

    Every method is validated on the original pairs. An edited pair is harder to tell apart, so margins
    and accuracies would not compare.
    """
    source = parse_method(settings.method).source if isinstance(settings, TrainSettings) else "original"
    table, summary = _tokenize(settings, scratch / "training.arrow", source)
    is_separate = bool(settings.validation_data or settings.validation_split)
    held_out = np.zeros(len(table), bool) if is_separate else _hold_out(settings, table, summary["rows"])
    edited = held_out & (source in ("bridged", "continued"))
    parts, validation_summary = [_flagged(table, held_out, edited)], None
    if is_separate:
        validation, validation_summary = _tokenize_separate(settings, scratch / "validation.arrow")
        parts.append(_flagged(_with_weights_of(table, validation), True, False))
    elif edited.any():
        others = set(range(1, summary["rows"] + 1)) - set(table["row"].filter(edited).to_pylist())
        (scratch / "others.txt").write_text("".join(f"{row}\n" for row in others))
        only_those = settings.model_copy(
            update={"exclude": str(scratch / "others.txt"), "distance_split": None}
        )
        parts.append(_flagged(_tokenize(only_those, scratch / "validation.arrow")[0], True, False))
    data = Dataset(pa.concat_tables(parts))
    if settings.validate_every and not len(data.validation):
        raise UserError(
            "--validate-every is set, and nothing is held out. Give --validation-share or --validation-data."
        )
    return Prepared(data, summary, validation_summary)


def _tokenize_separate(settings: LoopSettings, path: Path) -> tuple[pa.Table, dict[str, Any]]:
    """The validation data is read whole."""
    changes = dict.fromkeys(("exclude", "max_rows", "distance_split")) | {"split": settings.validation_split}
    if settings.validation_data:
        changes |= {"data": settings.validation_data, "subset": None, "revision": None}
    try:
        return _tokenize(settings.model_copy(update=changes), path)
    except UserError as error:
        raise UserError(f"For validation: {error}".replace("--split", "--validation-split")) from None


def _flagged(table: pa.Table, held_out: np.ndarray | bool, edited: np.ndarray | bool) -> pa.Table:
    for name, flags in ((HELD_OUT, held_out), (EDITED, edited)):
        table = table.append_column(name, pa.array(np.full(len(table), flags)))
    return table


def _with_weights_of(training: pa.Table, validation: pa.Table) -> pa.Table:
    """Separate validation pairs need no external weights: all their tokens count alike."""
    for field in training.schema:
        if field.name.endswith("_weights"):
            diffs = validation[field.name.replace("_weights", "_diff")].to_numpy()
            validation = validation.append_column(
                field, pa.array([np.zeros(len(d)) for d in diffs], field.type)
            )
    return validation


def _tokenize(
    settings: LoopSettings, path: Path, source: Source = "original"
) -> tuple[pa.Table, dict[str, Any]]:
    if isinstance(settings, TrainSettings):
        summary = prepare.prepare_pairs(
            settings, path, source=source, distance_split=settings.distance_part()
        )
    else:
        summary = prepare.prepare_conversations(settings, path)
    table = read_table(path)
    if not len(table):
        raise UserError(f"{settings.data} has no usable rows ({summary['dropped']}). See `bmc inspect`.")
    return table, summary


def _hold_out(settings: LoopSettings, table: pa.Table, rows: int) -> np.ndarray:
    share = settings.validation_share
    if share is None:
        seen = settings.max_steps * (settings.batch_size or DEFAULT_BATCH) if settings.max_steps else rows
        share = holdout.default_share(rows, min(rows, seen))
    held_out = holdout.held_out(table, share) if share else np.zeros(len(table), bool)
    if settings.validation_share and (held_out.all() or not held_out.any()):
        raise UserError(
            f"A validation share of {share} holds out {held_out.sum()} of the {len(table)} usable rows. "
            "Change it, or give separate --validation-data."
        )
    return np.zeros(len(table), bool) if held_out.all() else held_out


def check_model(reference: str, longest: int) -> None:
    """What the configuration alone can show."""
    try:
        config = dict(json.loads((models.fetch(reference, weights=False) / models.CONFIG).read_bytes()))
    except (ValueError, TypeError) as error:
        raise UserError(f"The {models.CONFIG} of {reference} is damaged ({error}). Restore it.") from None
    if config.get("quantization_config"):
        raise UserError(f"{reference} is quantized, and cannot be trained. Use its unquantized version.")
    if config.get("is_encoder_decoder"):
        raise UserError(f"{reference} is an encoder-decoder model. Use a decoder-only language model.")
    limit = config.get("n_positions") or config.get("max_position_embeddings")
    stretched = (config.get("rope_scaling") or config.get("rope_parameters") or {}).get("factor")
    if limit and longest > limit * (stretched or 1):
        raise UserError(
            f"{reference} takes at most {limit} tokens, and the data has a sequence of {longest}. "
            f"Pass --max-length {limit}."
        )


def check_same_tokens(reference: str, tokenizer: Any) -> None:
    """The reference scores the policy's token ids, so they must mean the same to it."""
    from transformers import AutoTokenizer

    try:
        theirs = AutoTokenizer.from_pretrained(
            models.fetch(reference, weights=False), trust_remote_code=False
        )
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot load the tokenizer of the reference {reference}: {error}") from None
    # Fine-tunes often rename or add special tokens, which leaves the text's own tokens as they were.
    ours, known = tokenizer.get_vocab(), theirs.get_vocab()
    special = tokenizer.get_added_vocab()
    if any(known.get(token) != number for token, number in ours.items() if token not in special):
        raise UserError(
            f"The reference {reference} has another vocabulary than the model. "
            "Use a reference of the same family, or leave it out."
        )
