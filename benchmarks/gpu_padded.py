"""The peer on a GPU: a padded transformers DPO step with a live reference.

It has float32 master weights under bfloat16 autocast, a fused optimiser and no recomputation.
"""

import copy

import numpy as np
import torch
from torch.nn.functional import cross_entropy, logsigmoid
from torch.nn.utils.rnn import pad_sequence


class PaddedTrainer:
    def __init__(self, model: torch.nn.Module, beta: float, lr: float) -> None:
        self.policy, self.beta = model, beta
        self.reference = copy.deepcopy(model).requires_grad_(False)
        for module in self.reference.modules():
            if isinstance(module, torch.nn.Linear):
                module.weight = torch.nn.Parameter(module.weight.bfloat16(), requires_grad=False)
        self.optimiser = torch.optim.AdamW(model.parameters(), lr=lr, weight_decay=0, fused=True)

    def step(self, rows: list[dict], micro_batch: int, update: bool) -> dict[str, float]:
        """Padding on the right needs no mask, and without one SDPA can use its causal kernels."""
        total = 0
        for start in range(0, len(rows), micro_batch):
            ids, labels = self._pad(rows[start : start + micro_batch])
            with torch.autocast(ids.device.type, torch.bfloat16):
                with torch.no_grad():
                    reference = _log_probs(self.reference, ids, labels)
                policy = _log_probs(self.policy, ids, labels)
            chosen, rejected = (policy - reference).chunk(2)
            loss = -logsigmoid(self.beta * (chosen - rejected)).sum() / len(rows)
            loss.backward()
            total += loss.detach()
        norm = torch.nn.utils.clip_grad_norm_(self.policy.parameters(), 1.0)
        if update:
            self.optimiser.step()
        self.optimiser.zero_grad()
        return {"loss": float(total), "grad_norm": float(norm)}

    def _pad(self, rows: list[dict]) -> list[torch.Tensor]:
        parts = [(row["prompt_ids"], row[f"{side}_ids"]) for side in ("chosen", "rejected") for row in rows]
        ids = [np.r_[prompt, response] for prompt, response in parts]
        labels = [np.r_[np.full(len(prompt) - 1, -100), response, -100] for prompt, response in parts]
        return [
            pad_sequence([torch.from_numpy(x).long() for x in values], True, filler).to(
                self.policy.device, non_blocking=True
            )
            for values, filler in ((ids, 0), (labels, -100))
        ]


def _log_probs(model: torch.nn.Module, ids: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    logits = model(input_ids=ids, use_cache=False).logits
    return -cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none").view_as(labels).sum(1)
