description: Bridge with a local editor, then train DPO and DPO-BMC adapters on an 8B model, one stage at a time.
hardware: One 80 GB GPU and the gpu extra (calculated, not measured).
baseline: dpo

vars:
  data: ???  # your preference file
  model: meta-llama/Llama-3.1-8B-Instruct
  editor: Qwen/Qwen2.5-14B-Instruct
  benchmark: [gsm8k, openbookqa]

stages:
  bridge:
    run: bridge
    data: ${data}
    editor: ${editor}
    workers: 1
  train:
    run: train
    data: stage:bridge
    model: ${model}
    lora_rank: 16
    workers: 1
    sweep:
      method: [dpo, dpo-bmc]
  before:
    run: eval
    model: ${model}
    benchmark: ${benchmark}
    workers: 1
  after:
    run: eval
    model: stage:train
    benchmark: ${benchmark}
    workers: 1
