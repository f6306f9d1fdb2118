"""At start-up, small pairs go through the fast step and through the model's own forward pass.

The fastest path that gives the model's own results is the one that trains.
"""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers import AttentionInterface

from bmc_platform.errors import UserError
from bmc_platform.training.attention import tree_attention
from bmc_platform.training.examples import Example
from bmc_platform.training.forward import PackedModel
from bmc_platform.training.packing import pack

# The mean difference allowed, as a share of the log-probabilities' mean size.
TOLERANCE, BFLOAT16_TOLERANCE = 1e-4, 2e-2
# With equal shapes rounding is equal too, so a neighbour's influence shows in any precision.
LEAK_TOLERANCE = 1e-3
# The compiler tunes its kernels for the first batch that it sees, so that one is of a usual size.
COMPILED_PROBES = {"cpu": 12, "cuda": 128}
WATCHED = "bmc_trees_watched"
# Arguments to attention that change its result and that tree attention does not implement.
UNSUPPORTED_ARGUMENTS = ("s_aux", "position_bias", "indices")


@torch.no_grad()
def choose_path(model: PackedModel, device: torch.device | str, longest: int) -> str | None:
    """Set the model's path, on every rank. Gives a sentence for the log if that is not the fast one.

    `longest` is the most tokens in a prompt and one response.
    """
    name = type(model.language_model).__name__
    winner_changed, pairs = _probes(model.language_model.get_input_embeddings().weight.shape[0])
    model.use("logits")
    try:
        with _embedding_types(model) as dtypes:
            own, changed = (_score(model, examples, device) for examples in (pairs, winner_changed))
    except (TypeError, ValueError, AttributeError, NotImplementedError) as error:
        raise UserError(f"{name} cannot be trained: it does not run on token ids alone ({error}).") from None
    if not own.isfinite().all():
        raise UserError(f"{name} gives non-finite log-probabilities. Check its weights, or use fp32.")
    rounded = _rounds(dtypes, device)
    allowed = _allowed(own, rounded)
    # Other tokens change the shapes that experts multiply, and with them the rounding.
    routed = any(part.endswith(".experts") for part, _ in model.named_modules())
    influence = allowed if routed and rounded else LEAK_TOLERANCE
    # The two sets of probes part only after their first prediction.
    if _on_any_rank(bool((own[0] - changed[0]).abs() > influence), device):
        raise UserError(f"{name} cannot be trained: it is not causal. Use a decoder-only language model.")

    def differs() -> bool:
        return not (_score(model, pairs, device) - own).abs().mean() <= allowed

    def tree_fault() -> str | None:
        calls: list[dict[str, Any]] = []

        def watched(module: nn.Module, *tensors: Any, **arguments: Any) -> tuple[Tensor, None]:
            calls.append({**arguments, "mask": tensors[3]})
            return tree_attention(module, *tensors, **arguments)

        AttentionInterface.register(WATCHED, watched)
        model.use("trees", WATCHED)
        if differs():
            return "packed, it gives other results than its own forward pass"
        fault = _unseen_fault(model.language_model.config.get_text_config(), calls, longest)
        batch = pack(pairs).to(device)
        packed, kept = model(batch), slice(len(pairs[0].chosen) + 1, None)
        if (packed - _score(model, winner_changed, device))[kept].abs().max() > influence:
            return "packed sequences would see each other"
        # In bfloat16, wrong positions could pass for rounding.
        if torch.equal(packed, model(replace(batch, position_ids=torch.zeros_like(batch.position_ids)))):
            return "it ignores the positions that it is given"
        return fault

    plain_head = type(model.language_model.get_output_embeddings()) is nn.Linear
    reason = _attempt(tree_fault) if plain_head else "its output head is not a plain linear layer"
    if not _on_any_rank(bool(reason), device):
        model.use("trees")
        return None
    model.use("rows")
    if _on_any_rank(not plain_head or bool(_attempt(differs)), device):
        model.use("logits")
    return (
        f"{name} cannot share a prefix ({reason or 'as another worker found'}): it gets one sequence a row."
    )


@torch.no_grad()
def compile_layers(model: PackedModel, device: torch.device | str) -> str | None:
    """Compile the model on every rank, if it then gives the same results. If not, gives the reason."""
    if not model.shared:
        return "the model does not take the fast step"
    vocabulary = model.language_model.get_input_embeddings().weight.shape[0]
    examples = _many_probes(vocabulary, COMPILED_PROBES[torch.device(device).type])
    with _embedding_types(model) as dtypes:
        eager = _score(model, examples, device)
    model.fusion.start()
    with warnings.catch_warnings(action="ignore"):  # a failed trace comes with pages of them
        compiled = _score(model, examples, device)
    if not (compiled - eager).abs().mean() <= _allowed(eager, _rounds(dtypes, device)):
        model.fusion.stop("compiled, the model gives other results")
    if _on_any_rank(not model.fusion.on, device):
        model.fusion.stop("it failed on another worker")
    return model.fusion.failure


@contextmanager
def _embedding_types(model: PackedModel) -> Iterator[set[torch.dtype]]:
    """Under FSDP the compute type shows only during a pass."""
    dtypes: set[torch.dtype] = set()
    embeddings = model.language_model.get_input_embeddings()
    with embeddings.register_forward_hook(lambda module, inputs, output: dtypes.add(output.dtype)):
        yield dtypes


def _rounds(dtypes: set[torch.dtype], device: torch.device | str) -> bool:
    return torch.bfloat16 in dtypes or torch.is_autocast_enabled(torch.device(device).type)


def _allowed(log_probs: Tensor, rounded: bool) -> Tensor:
    return (BFLOAT16_TOLERANCE if rounded else TOLERANCE) * log_probs.abs().mean()


def _attempt(check: Any) -> Any:
    """An architecture that was not written for packed rows can fail on them in any way."""
    try:
        return check()
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        return f"packed, it raises {type(error).__name__}"


def _unseen_fault(config: Any, calls: list[dict[str, Any]], longest: int) -> str | None:
    """What a short pair cannot show."""
    kinds = set(getattr(config, "layer_types", None) or [])
    if not calls or kinds - {"full_attention", "sliding_attention"}:
        return "not all of its layers use plain attention"
    if any(call.get(name) is not None for call in calls for name in ("mask", *UNSUPPORTED_ARGUMENTS)):
        return "its attention has biases or masks of its own"
    window = getattr(config, "sliding_window", None)
    slides = window and window < longest and (not kinds or "sliding_attention" in kinds)
    if slides and not any(call.get("sliding_window") for call in calls):
        return "its sliding window exists only in its masks"
    rope = getattr(config, "rope_parameters", None) or {}
    limit = {
        "longrope": rope.get("original_max_position_embeddings"),
        "dynamic": getattr(config, "max_position_embeddings", None),
    }.get(rope.get("rope_type", ""))
    if limit and longest > limit:
        return f"beyond {limit} tokens its positions depend on the longest sequence in the batch"
    return None


def _probes(vocabulary: int) -> tuple[list[Example], list[Example]]:
    """Two pairs, and the same with the first winner changed after its first token."""
    generator = np.random.default_rng(0)

    def pair(opening: int, *lengths: int) -> Example:
        prompt, chosen, rejected = (generator.integers(vocabulary // 8, vocabulary // 2, n) for n in lengths)
        # These put the first winner at the start of the row, where all the rest could see it.
        prompt[0], chosen[0], rejected[0] = opening, vocabulary // 8, vocabulary // 2
        return Example(prompt, chosen, rejected, np.zeros(len(chosen) + len(rejected)))

    first, second = pair(vocabulary // 8, 4, 8, 6), pair(vocabulary // 2, 3, 5, 7)
    changed = replace(first, chosen=np.r_[first.chosen[:1], first.chosen[1:] + 1])
    return [changed, second], [first, second]


def _many_probes(vocabulary: int, count: int) -> list[Example]:
    """Short pairs, which fit any context, of about 30 tokens each."""
    ids = np.random.default_rng(0).integers(vocabulary // 8, vocabulary // 2, (count, 3, 11))
    return [Example(prompt, chosen, rejected, np.zeros(22)) for prompt, chosen, rejected in ids]


def _score(model: PackedModel, examples: list[Example], device: torch.device | str) -> Tensor:
    return model(pack(examples, model.shared).to(device))


def _on_any_rank(condition: bool, device: torch.device | str) -> bool:
    """Ranks that took different paths would wait for each other for ever."""
    votes = torch.tensor(int(condition), device=device)
    if dist.is_initialized():
        dist.all_reduce(votes)
    return bool(votes)
