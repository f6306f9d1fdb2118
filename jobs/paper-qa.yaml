description: The paper's question-answering experiment, with every baseline.
hardware: Eight 80 GB GPUs and the gpu extra (calculated, not measured).
departures: >
  The paper's editor, gpt-4-0125-preview, is retired, so you name one. Answers are compared without
  regard to case, and training rows that are in a benchmark are set aside.
  Each baseline's grid is decided on 2% of the pairs, held out. The instructions to the editor, and the
  details of DPO-CW and DPO-EW, are our own.
baseline: dpo

vars:
  data: ???  # the ECQA and QASC training solutions (docs/jobs.md)
  model: meta-llama/Llama-2-7b-hf
  editor: ???  # the name that the endpoint knows
  endpoint: ???  # the key is read from OPENAI_API_KEY
  benchmark: [ecqa, qasc, openbookqa, strategyqa]

stages:
  sft:
    run: sft
    data: ${data}
    model: ${model}
    template: instruction
    epochs: 1
    workers: 8
  pairs:
    run: pairs
    data: ${data}
    model: stage:sft
    keep_correct: true  # as in the paper, the editor says which answers need no change
  bridge:
    run: bridge
    data: stage:pairs
    task: qa
    editor: ${editor}
    endpoint: ${endpoint}
  continued:
    run: pairs
    loser: continued
    data: stage:bridge
    model: stage:sft
  weighted:
    run: weigh
    data: stage:bridge
    editor: ${editor}
    endpoint: ${endpoint}
  train:
    run: train
    data: stage:bridge
    model: stage:sft
    beta: 0.05
    delta: 3
    workers: 8
    validation_share: 0.02
    sweep:
      - {method: [dpo], beta: [0.01, 0.05, 0.1]}
      - {method: [ipo], tau: [0.01, 0.1, 0.5, 1]}
      - {method: [r-dpo], alpha: [0.05, 0.1, 0.5, 1]}
      - {method: [simpo], beta: [2, 2.5], gamma: [0.3, 1, 1.6]}
      - {method: [orpo], kappa: [0.1, 0.5, 1, 2]}
      - {method: [figa, dpo-bc, dpo-mc, dpo-bmc]}
      - {method: [dpo-cw], data: "stage:continued"}
      - {method: [dpo-ew], data: "stage:weighted"}
  best:
    run: pick
    from: stage:train
    per: [method]
  before:
    run: eval
    model: stage:sft
    benchmark: ${benchmark}
  after:
    run: eval
    model: stage:best
    benchmark: ${benchmark}
