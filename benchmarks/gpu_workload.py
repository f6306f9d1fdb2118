"""Llama architectures with random weights, and random pairs of UltraFeedback's lengths."""

import numpy as np
import torch
from transformers import AutoModelForCausalLM, LlamaConfig

LLAMA_3 = {
    "vocab_size": 128256,
    "num_key_value_heads": 8,
    "intermediate_size": 8192,
    "tie_word_embeddings": True,
}
SHAPES = {
    "1b": {**LLAMA_3, "hidden_size": 2048, "num_hidden_layers": 16, "num_attention_heads": 32},
    "3b": {**LLAMA_3, "hidden_size": 3072, "num_hidden_layers": 28, "num_attention_heads": 24},
    "8b": {
        **LLAMA_3,
        "hidden_size": 4096,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "intermediate_size": 14336,
        "tie_word_embeddings": False,
    },
    "tiny": {
        "vocab_size": 512,
        "hidden_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "intermediate_size": 64,
    },
}
MAX_LENGTH = 2048

# Token counts of prompts, winners and losers in 746 UltraFeedback pairs, under SmolLM2's tokenizer.
LEVELS = [0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99, 1]
QUANTILES = [
    [34, 42, 47, 60, 86, 112, 152, 210, 321, 518, 703, 1195, 1389],
    [2, 19, 47, 88, 154, 218, 320, 417, 527, 658, 770, 984, 1095],
    [2, 22, 49, 90, 136, 194, 266, 340, 443, 554, 702, 936, 1013],
]
RANK_CORRELATION = [[1, -0.28, -0.14], [-0.28, 1, 0.56], [-0.14, 0.56, 1]]


def make_model(shape: str, device: torch.device) -> torch.nn.Module:
    torch.manual_seed(0)
    config = LlamaConfig(**SHAPES[shape], max_position_embeddings=MAX_LENGTH)
    with device:
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def make_rows(count: int, shape: str) -> list[dict]:
    """The tokens are random, so nothing is shared but each pair's own prompt."""
    generator = np.random.default_rng(0)
    rows: list[dict] = []
    while len(rows) < count:
        levels = torch.special.ndtr(torch.tensor(generator.multivariate_normal([0] * 3, RANK_CORRELATION)))
        lengths = [
            int(np.interp(level, LEVELS, known)) for level, known in zip(levels, QUANTILES, strict=True)
        ]
        if lengths[0] + max(lengths[1:]) <= MAX_LENGTH:
            ids = [generator.integers(SHAPES[shape]["vocab_size"], size=n, dtype=np.int32) for n in lengths]
            rows.append(
                {
                    "row": len(rows),
                    **dict(zip(("prompt_ids", "chosen_ids", "rejected_ids"), ids, strict=True)),
                    "chosen_diff": np.ones(lengths[1], np.int8),
                    "rejected_diff": np.ones(lengths[2], np.int8),
                }
            )
    return rows
