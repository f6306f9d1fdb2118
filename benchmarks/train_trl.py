"""The peer on a CPU: one run of TRL's DPOTrainer on given token ids, in order.

    python benchmarks/train_trl.py JOB.json

It writes its losses, gradient norms and times to `result.json` in the job's output folder.
"""

import json
import sys
import time
from functools import partial
from pathlib import Path

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, TrainerCallback
from trl import DPOConfig, DPOTrainer

from bmc_platform.training import cpu


class Trainer(DPOTrainer):
    reference_seconds = 0.0

    def _prepare_dataset(self, dataset, *args, **kwargs):
        return dataset

    def compute_ref_log_probs(self, *args, **kwargs):
        if not self.reference_seconds:
            super().compute_ref_log_probs(*args, **kwargs)  # so that compiling is not timed
        start = time.perf_counter()
        values = super().compute_ref_log_probs(*args, **kwargs)
        self.reference_seconds += time.perf_counter() - start
        return values


class Clock(TrainerCallback):
    def __init__(self):
        self.seconds = []

    def on_step_begin(self, *args, **kwargs):
        self.start = time.perf_counter()

    def on_step_end(self, *args, **kwargs):
        self.seconds.append(time.perf_counter() - self.start)


def main(job: dict) -> None:
    if job["fastest_matmul"]:
        cpu.use_fastest_matmul()
    config = DPOConfig(
        output_dir=job["out"],
        use_cpu=True,
        bf16=False,
        num_train_epochs=1,
        train_sampling_strategy="sequential",
        lr_scheduler_type="constant",
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        **job["config"],
    )
    attention, _, compiled = job["kernels"].partition("+")
    load = partial(
        AutoModelForCausalLM.from_pretrained,
        job["model"],
        dtype=torch.float32,
        attn_implementation=attention,
    )
    # A data set on disk lets later runs of a sweep reuse TRL's own cache of the reference.
    pairs = Dataset.from_json(job["pairs"], cache_dir=job["cache"])
    clock = Clock()
    reference = None if config.precompute_ref_log_probs else load()
    model = load()
    if compiled:
        # TRL's `torch_compile` would compile every layer apart, and only after the reference pass.
        for layer in model.base_model.layers:
            layer.compile(dynamic=True)
    trainer = Trainer(model, reference, args=config, train_dataset=pairs, callbacks=[clock])
    trainer.train()
    trainer.save_model()
    steps = [entry for entry in trainer.state.log_history if "loss" in entry]
    result = {
        "reference_seconds": trainer.reference_seconds,
        "step_seconds": clock.seconds,
        "losses": [entry["loss"] for entry in steps],
        "grad_norms": [entry["grad_norm"] for entry in steps],
    }
    Path(job["out"], "result.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main(json.loads(Path(sys.argv[1]).read_text()))
