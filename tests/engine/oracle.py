"""What a model says by itself: one sequence, its own forward pass, and no cache."""

import random

import torch
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast


@torch.inference_mode()
def logprobs(model, ids):
    return model(torch.tensor([ids], device=model.device)).logits[0].float().log_softmax(-1).cpu()


def assert_greedy(model, request, result, tolerance=1e-4):
    """Every token of the answer is the model's first choice after those before it."""
    assert result.error is None
    assert result.token_ids
    table = logprobs(model, [*request.prompt_ids, *result.token_ids])[len(request.prompt_ids) - 1 : -1]
    chosen = table[range(len(table)), result.token_ids]
    assert (table.amax(-1) - chosen).max() <= tolerance


def assert_prompt_scores(model, request, result, tolerance=1e-4):
    ids = [] if request.prompt_logprobs is None else list(request.prompt_ids[1:])
    assert [score.token_id for score in result.prompt_logprobs] == ids
    expected = logprobs(model, request.prompt_ids)[range(len(ids)), ids]
    found = torch.tensor([score.logprob for score in result.prompt_logprobs])
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=0)


def prompts(count, seed=0, vocabulary=300):
    """Of very uneven length. Every other one begins with the same 70 tokens."""
    generator = random.Random(seed)

    def tokens(length):
        return [generator.randrange(2, vocabulary) for _ in range(length)]

    opening = tokens(70)
    lengths = [1, 2, 16, 17, 31, 32, 33, 90]
    return [opening * (index % 2) + tokens(generator.choice(lengths)) for index in range(count)]


def byte_fallback_tokenizer():
    """As in Llama 2 and Mistral, a character outside the vocabulary is one token for each byte."""
    names = ["a", *(f"<0x{byte:02X}>" for byte in range(256))]
    tokenizer = Tokenizer(models.BPE({name: at for at, name in enumerate(names)}, [], byte_fallback=True))
    tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer)
