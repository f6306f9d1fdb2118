description: >
  Bridge with a 70B editor, train every weight of an 8B model with DPO and with DPO-BMC at three values
  of δ, pick δ on held-out pairs, and score the results.
hardware: Eight 80 GB GPUs and the gpu extra (calculated, not measured).
baseline: dpo

vars:
  data: ???  # your preference file
  model: meta-llama/Llama-3.1-8B-Instruct
  editor: meta-llama/Llama-3.3-70B-Instruct
  benchmark: [gsm8k, math, ecqa, openbookqa]

stages:
  bridge:
    run: bridge
    data: ${data}
    editor: ${editor}
    gpus: 4  # one copy of the editor is split over four
    workers: 2
  train:
    run: train
    data: stage:bridge
    model: ${model}
    workers: 8
    validation_share: 0.02
    sweep:
      - {method: [dpo]}
      - {method: [dpo-bmc], delta: [1.5, 2.5, 3.5]}
  best:
    run: pick
    from: stage:train
    per: [method]
  before:
    run: eval
    model: ${model}
    benchmark: ${benchmark}
  after:
    run: eval
    model: stage:best
    benchmark: ${benchmark}
