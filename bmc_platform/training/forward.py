"""A transformers model as a function from a micro-batch to its tokens' log-probabilities."""

from contextlib import nullcontext
from typing import Any, Literal

import torch
from torch import Tensor, nn

from bmc_platform.training import activations, attention, fusion, head
from bmc_platform.training.packing import Batch

# trees: the fast step. rows: the model's own attention, one sequence a row. logits: its own head too.
Path = Literal["trees", "rows", "logits"]


class PackedModel(nn.Module):
    """The head runs inside `forward`, so this module can be FSDP's root, tied embeddings and all."""

    path: Path

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        config = self.language_model.config
        text_config = config.get_text_config()
        self.shaping = head.Shaping.of(text_config)
        # transformers' SDPA attention leaves the soft cap out.
        self.capped = bool(getattr(text_config, "attn_logit_softcapping", None))
        self.own_attention = "eager" if self.capped else config._attn_implementation
        self.fusion = fusion.Fusion(self.layers)
        self.use("trees")
        # Dropout would make the policy differ from its reference.
        self.eval()

    @property
    def language_model(self) -> Any:
        return self.model.get_base_model() if hasattr(self.model, "get_base_model") else self.model

    @property
    def layers(self) -> list[nn.Module]:
        stacks = [module for module in self.model.modules() if isinstance(module, nn.ModuleList)]
        return list(max(stacks, key=lambda stack: sum(p.numel() for p in stack.parameters()), default=[]))

    @property
    def shared(self) -> bool:
        """Whether batches are to be packed as trees."""
        return self.path == "trees"

    def use(self, path: Path, implementation: str = attention.IMPLEMENTATION) -> None:
        self.path = path
        self.language_model.config._attn_implementation = (
            implementation if self.shared else self.own_attention
        )

    def forward(self, batch: Batch) -> Tensor:
        """The log-probability of each scored token, in float32."""
        if bool(batch.branches) != self.shared:
            raise ValueError("pack this model's batches with shared=model.shared")
        model = self.language_model
        if self.path == "logits":
            logits = model(input_ids=batch.input_ids, use_cache=False).logits.flatten(0, 1)[batch.rows]
            log_probs = -nn.functional.cross_entropy(logits.float(), batch.targets, reduction="none")
            return log_probs[batch.predictions]
        projection = model.get_output_embeddings()
        device, extras = batch.input_ids.device, {}
        if self.shared:
            autocast = torch.is_autocast_enabled(device.type)
            dtype = torch.get_autocast_dtype(device.type) if autocast else projection.weight.dtype
            extras = {
                "position_ids": batch.position_ids,
                "tree_layout": attention.Layout(batch.branches, device),
                "use_flash": attention.has_flash_kernel(device, dtype) and not self.capped,
            }
        # The compiler makes this choice for itself.
        frugal = device.type == "cpu" and not self.fusion.on
        with activations.recomputing_cheap_ones() if frugal else nullcontext():
            hidden = model.base_model(input_ids=batch.input_ids, use_cache=False, **extras).last_hidden_state
        hidden = hidden.flatten(0, 1).index_select(0, batch.rows)
        fused = self.fusion.on and len(hidden) > 1
        return head.log_probs(hidden, projection, batch.targets, self.shaping, fused)[batch.predictions]

    def flops(self, batch: Batch, backward: bool = True) -> float:
        """Shared tokens count once, and masked scores and recomputation not at all."""
        config = self.language_model.config.get_text_config()
        layers = self.layers

        def per_token(matrices: list[Tensor]) -> int:
            # A multiplication and an addition, for the output, the input's gradient and the weight's.
            return sum(2 * m.numel() * (2 + m.requires_grad if backward else 1) for m in matrices)

        body = per_token([p for layer in layers for p in layer.parameters() if p.ndim > 1])
        output = per_token([self.language_model.get_output_embeddings().weight])
        heads = getattr(config, "num_attention_heads", 0)
        width = heads * (getattr(config, "head_dim", None) or config.hidden_size // max(heads, 1))
        per_score = 4 * width * len(layers) * (3 if backward else 1)
        scores = sum(length * (len(path) - length / 2) for length, path in batch.branches)
        total = body * batch.input_ids.numel() + output * len(batch.targets) + per_score * scores
        return 0.0 if batch.is_filler else total
