"""The stages `train`, `sft` and `export`, on the driver."""

import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from bmc_platform import models, progress, storage
from bmc_platform.data.rendering import end_of_turn_ids
from bmc_platform.data.templates import load_tokenizer
from bmc_platform.errors import UserError
from bmc_platform.settings import Input, flag
from bmc_platform.stage import StageContext, Summary
from bmc_platform.training import inputs, samples, saving
from bmc_platform.training.config import Blueprint, Run
from bmc_platform.training.journal import Journal, write_lines
from bmc_platform.training.methods import LossConfig
from bmc_platform.training.schedule import Schedule, count_steps, default_batch_size
from bmc_platform.training.settings import ExportSettings, LoopSettings, SftSettings, TrainSettings
from bmc_platform.training.summary import describe_data, describe_steps

FINAL_METRICS = ("loss", "margin", "accuracy", "val_loss", "val_margin", "val_accuracy", "val_kl")


def run_train(settings: TrainSettings, context: StageContext) -> Summary:
    defaults = TrainSettings.model_fields
    if idle := sorted(name for name in settings.idle() if getattr(settings, name) != defaults[name].default):
        progress.say(f"{context.name}: {settings.method} does not use {', '.join(map(flag, idle))}.")
    return _run(settings, context)


def run_sft(settings: SftSettings, context: StageContext) -> Summary:
    return _run(settings, context)


def _run(settings: LoopSettings, context: StageContext) -> Summary:
    started = time.monotonic()
    with planned(settings, context) as plan:
        placement = context.place(settings)
        progress.say(f"{context.name}: {plan.outline()}")
        from bmc_platform.training import ray_train

        with plan.stored(), closing(Journal(context, plan.run.schedule.steps)) as journal:
            result = ray_train.fit(plan.run, placement, journal.report, context.check_stop)
        return plan.finish(result) | {"seconds": round(time.monotonic() - started, 2)}


@dataclass(frozen=True)
class Plan:
    """A run whose inputs have passed every check that needs no model. Nothing is written yet."""

    run: Run
    prepared: inputs.Prepared
    tokenizer: Any

    def outline(self) -> str:
        schedule = self.run.schedule
        return f"{describe_data(self._counts())}. {describe_steps(schedule.steps, schedule.batch_size)}."

    def _counts(self) -> Summary:
        data, source = self.prepared.data, self.prepared.summary
        return {
            "sequences" if self.run.method_name == "sft" else "pairs": len(data.training),
            "held_out": len(data.validation),
            **{name: source[name] for name in ("rows", "dropped", "edit_distance") if name in source},
        }

    @contextmanager
    def stored(self) -> Iterator[None]:
        """Put the inputs where workers can reach them. They go again afterwards, so that a run which
        failed before its first step leaves its folder free for a corrected command."""
        try:
            self.prepared.store(self.run.data)
            with saving.folder(self.run.tokenizer) as folder:
                self.tokenizer.save_pretrained(folder)
            yield
        finally:
            storage.remove(self.run.data)
            storage.remove(self.run.tokenizer)

    def finish(self, result: dict[str, Any]) -> Summary:
        """Write what reports read beside the model, and summarise what `loop.train` returned."""
        run, data = self.run, self.prepared.data
        if run.method_name != "sft":
            rows = samples.rows(data, result["samples"], self.tokenizer)
            write_lines(storage.join(run.out, "tokens.jsonl"), rows)
        history = result["history"]
        summary = {
            "method": run.method_name,
            "model": storage.join(run.out, "model"),
            "steps": len(history),
            "batch_size": run.schedule.batch_size,
            **self._counts(),
            "first_loss": history[0]["loss"],
            **{name: history[-1][name] for name in FINAL_METRICS if name in history[-1]},
            "mean_grad_norm": fmean(metrics["grad_norm"] for metrics in history),
            "tokens_per_second": sum(m["tokens"] for m in history) / sum(m["seconds"] for m in history),
            "memory_gib": max(metrics["memory_gib"] for metrics in history),
            **{name: value for name, value in result.items() if name not in ("history", "samples")},
        }
        if self.prepared.validation_summary:
            summary["validation_dropped"] = self.prepared.validation_summary["dropped"]
        return summary


@contextmanager
def planned(settings: LoopSettings, context: StageContext) -> Iterator[Plan]:
    with tempfile.TemporaryDirectory() as scratch:
        prepared = inputs.prepare_data(settings, Path(scratch))
        tokenizer = load_tokenizer(settings.model, settings.template)
        run = _configure(settings, context, prepared, tokenizer)
        for model in filter(None, (settings.model, run.reference)):
            inputs.check_model(model, prepared.data.longest_sequence)
        if run.reference:
            inputs.check_same_tokens(run.reference, tokenizer)
        yield Plan(run, prepared, tokenizer)


def _configure(
    settings: LoopSettings, context: StageContext, prepared: inputs.Prepared, tokenizer: Any
) -> Run:
    count = len(prepared.data.training)
    batch_size = min(count, settings.batch_size or default_batch_size(count, settings.epochs))
    steps = count_steps(count, batch_size, settings.epochs, settings.max_steps)
    method, loss, token_samples = "sft", LossConfig(), 0
    reference, digest = None, context.inputs["model"]
    if isinstance(settings, TrainSettings):
        method, loss = settings.method, settings.loss_config()
        usual_samples = samples.default_count(prepared.data, steps * batch_size)
        token_samples = usual_samples if settings.token_samples is None else settings.token_samples
        if (
            settings.reference
            and "reference" not in settings.idle()
            and context.inputs["reference"] != digest
        ):
            reference, digest = models.pin(settings.reference), context.inputs["reference"]
    facts = {
        "method": method,
        "data": {
            "source": _public_name(settings.data),
            "digest": _public_name(context.inputs.get("data", "")),
            "rows": prepared.summary["rows"],
            "trained_on": count,
            "held_out": len(prepared.data.validation),
            "set_aside": prepared.summary["dropped"],
        },
        "settings": _public_settings(settings) | {"batch_size": batch_size},
    }
    shape = {"shape": settings.schedule, **settings.model_dump(include={"warmup", "seed", "shuffle"})}
    passed_on = {"weight_decay", "max_grad_norm", "precision", "export_precision", "token_budget"}
    passed_on |= {"recompute", "compile", "checkpoint_every", "keep_checkpoints", "validate_every"}
    return Run(
        key=context.key,
        blueprint=Blueprint(
            models.pin(settings.model),
            settings.lora_rank,
            settings.lora_scale(),
            end_of_turn_ids(tokenizer),
            facts,
        ),
        method_name=method,
        schedule=Schedule(steps, batch_size, settings.peak_lr(), **shape),
        data=storage.join(context.work, "examples.arrow"),
        tokenizer=storage.join(context.work, "tokenizer"),
        out=context.out,
        cache=context.cache,
        reference_digest=digest,
        reference=reference,
        loss=loss,
        token_samples=token_samples,
        **settings.model_dump(include=passed_on),
    )


def _public_settings(settings: LoopSettings) -> dict[str, Any]:
    paths = settings.marked(Input)
    given = {name: value for name, value in settings.result_settings().items() if value not in (None, {})}
    return {name: _public_name(value) if name in paths else value for name, value in given.items()}


def _public_name(reference: str) -> str:
    """A model card gets published, so of a path it gives only the last part."""
    return reference if models.is_hub_id(reference) else storage.name(reference)


def run_export(settings: ExportSettings, context: StageContext) -> Summary:
    from bmc_platform.training import checkpoints, export

    uri = storage.absolute(settings.checkpoint)
    if not storage.exists(storage.join(uri, checkpoints.RECORD)):
        usable = checkpoints.complete(uri)
        if not usable:
            raise UserError(
                f"{settings.checkpoint} holds no complete checkpoint. Give a folder such as "
                "RUN/checkpoints/step-000100. A finished run's model is already in RUN/model."
            )
        uri = usable[-1]
    checkpoint = checkpoints.read(uri)
    export.write(
        context.out,
        checkpoint.whole_weights(),
        checkpoint.blueprint,
        storage.join(uri, checkpoints.TOKENIZER),
        checkpoint.history,
        settings.export_precision,
    )
    return {"checkpoint": uri, "step": checkpoint.step, "model": storage.join(context.out, "model")}
