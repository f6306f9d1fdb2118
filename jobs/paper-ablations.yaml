description: >
  The paper's ablations, on question answering: the four variants, the bridged proportion, the editor, δ,
  and BMC under other objectives. With the same --out as paper-qa, it reuses the stages that they share.
hardware: Eight 80 GB GPUs and the gpu extra (calculated, not measured).
departures: >
  The paper's editor, gpt-4-0125-preview, is retired, so you name one. The instructions to the editor are
  our own. The paper also runs these on mathematics and instruction following.

vars:
  data: ???  # the ECQA and QASC training solutions (docs/jobs.md)
  model: meta-llama/Llama-2-7b-hf
  editor: ???  # the name that the endpoint knows
  endpoint: ???  # the key is read from OPENAI_API_KEY
  open_editor: meta-llama/Meta-Llama-3-70B-Instruct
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
    keep_correct: true
  bridge: &bridge
    run: bridge
    data: stage:pairs
    task: qa
    editor: ${editor}
    endpoint: ${endpoint}
  bridges:  # a point that equals `bridge` is the same run
    <<: *bridge
    sweep:
      - {variant: [improve-guided, improve-unguided, degrade-guided, degrade-unguided]}
      - {proportion: [0, 0.2, 0.4, 0.6, 0.8, 1]}
      - {editor: ["${editor}"]}
      - {editor: ["${open_editor}"], endpoint: null, gpus: 4, workers: 2}
  by-data: &train
    run: train
    data: stage:bridges
    model: stage:sft
    method: dpo-bmc
    delta: 3
    workers: 8
    validation_share: 0.02
  by-loss:
    <<: *train
    data: stage:bridge
    sweep:
      - {delta: [1, 1.5, 2, 2.5, 3, 3.5, 4, 5]}
      - {method: [ipo, ipo-bmc, orpo, orpo-bmc, r-dpo, r-dpo-bmc, simpo, simpo-bmc]}
  score-data:
    run: eval
    model: stage:by-data
    benchmark: ${benchmark}
  score-loss:
    run: eval
    model: stage:by-loss
    benchmark: ${benchmark}
