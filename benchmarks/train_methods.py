"""DPO-BMC against DPO. Whole commands vary by more than the two differ, so their steps take turns here.

    python benchmarks/train_methods.py MODEL PREPARED.arrow TURNS

It prints, for each turn, the time of a DPO-BMC step's gradients over that of a DPO step's.
"""

import json
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from bmc_platform.training import cpu, loading, passes
from bmc_platform.training.config import Blueprint, Run
from bmc_platform.training.dataset import HELD_OUT, Dataset, read_table
from bmc_platform.training.schedule import Schedule


def main(model: str, prepared: str, turns: str) -> None:
    cpu.use_fastest_matmul()
    table = read_table(Path(prepared))
    data = Dataset(table.append_column(HELD_OUT, [np.zeros(len(table), bool)]))
    run = Run("", Blueprint(model), "dpo", Schedule(1, 1, 0), "", "", "", "", "", compile=True)
    policy = loading.load_policy(run, data, loading.Compute(torch.device("cpu"), "fp32"), lambda *_: None)
    typical = [int(np.argsort(data.sizes)[len(table) // 2])]
    data.references.update(zip(typical, passes.log_probs(policy, data.examples(typical)), strict=True))

    def seconds(method: str) -> float:
        start = time.perf_counter()
        share = passes.my_share(policy, data.examples(typical))
        passes.accumulate_gradients(policy, share, replace(run, method_name=method))
        return time.perf_counter() - start

    ratios = []
    for _ in range(1 + int(turns)):
        first, bmc, bmc_again, last = map(seconds, ("dpo", "dpo-bmc", "dpo-bmc", "dpo"))
        ratios.append((bmc + bmc_again) / (first + last))
    print(json.dumps(ratios[1:]))


if __name__ == "__main__":
    main(*sys.argv[1:])
