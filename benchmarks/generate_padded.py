"""The peer for bridging: transformers' padded, batched `generate`, with rows sorted to pad the least."""

import json
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


def main(folder: str, prompts_file: str, batch_size: str, max_tokens: str) -> None:
    prompts = sorted(json.loads(Path(prompts_file).read_text()), key=len, reverse=True)
    tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    written = 0
    for start in range(0, len(prompts), int(batch_size)):
        batch = tokenizer.pad({"input_ids": prompts[start : start + int(batch_size)]}, return_tensors="pt")
        with torch.inference_mode():
            output = model.generate(**batch, max_new_tokens=int(max_tokens), do_sample=False)
        for ids in output[:, batch.input_ids.shape[1] :].tolist():
            written += ids.index(tokenizer.eos_token_id) + 1 if tokenizer.eos_token_id in ids else len(ids)
    print(json.dumps({"completion_tokens": written}))


if __name__ == "__main__":
    main(*sys.argv[1:])
