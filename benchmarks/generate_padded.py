"""The peer for bridging: transformers' padded, batched `generate`, with rows sorted to pad the least."""

import json
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


def main(folder: str, prompts_file: str, batch_size: str, max_tokens: str) -> None:
    prompts = json.loads(Path(prompts_file).read_text())
    rows = sorted(prompts, key=lambda row: -len(prompts[row]))
    tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    replies = []
    for start in range(0, len(rows), int(batch_size)):
        ids = [prompts[row] for row in rows[start : start + int(batch_size)]]
        batch = tokenizer.pad({"input_ids": ids}, return_tensors="pt")
        with torch.inference_mode():
            output = model.generate(**batch, max_new_tokens=int(max_tokens), do_sample=False)
        replies += tokenizer.batch_decode(output[:, batch.input_ids.shape[1] :], skip_special_tokens=True)
    print(json.dumps(dict(zip(rows, replies, strict=True))))


if __name__ == "__main__":
    main(*sys.argv[1:])
