description: >
  Bridge 40 sample pairs with live edits, train DPO-BMC on them, and score the model before and after.
  It shows the machinery and not the paper's gain. The samples are model-written.
hardware: Two CPU cores and 8 GB of memory.
baseline: before

vars:
  model: HuggingFaceTB/SmolLM2-135M-Instruct

stages:
  bridge:
    run: bridge
    data: ./quickstart/pairs.jsonl
    editor: ${model}
    task: instruction
    max_tokens: 64
    min_accepted: 0  # so small an editor fails often, and a refused edit keeps its original pair
  train:
    run: train
    data: stage:bridge
    model: ${model}
    method: dpo-bmc
    lr: 3e-6
    batch_size: 8
    epochs: 2
  before:
    run: eval
    model: ${model}
    benchmark: ./quickstart/questions.jsonl
    max_tokens: 48
  after:
    run: eval
    model: stage:train
    benchmark: ./quickstart/questions.jsonl
    max_tokens: 48
