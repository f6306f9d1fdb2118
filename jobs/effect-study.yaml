description: >-
  SFT, DPO, DPO-BC, DPO-MC and DPO-BMC over three seeds, on a synthetic counting task, with a tiny model
  trained from scratch and an editor that corrects by rule.
hardware: Two CPU cores. Start it with `python -m bmc_jobs.effect_study`, which makes its inputs.
departures: >-
  The task, the model and the editor are toys. Batches are smaller and learning rates higher
  than the paper's.
baseline: dpo

vars:
  inputs: runs/effect-study/inputs
  endpoint: http://127.0.0.1:8731/v1
  methods: [dpo, dpo-bc, dpo-mc, dpo-bmc]
  seeds: [1, 2, 3]
  # The tuning budget: four learning rates for each method, with a seed that is not scored.
  rates: [2.5e-5, 5.0e-5, 1.0e-4, 2.0e-4]
  sft_rates: [1.0e-4, 2.0e-4, 4.0e-4, 8.0e-4]

stages:
  start:
    run: sft
    data: ${inputs}/demonstrations.jsonl
    model: ${inputs}/untrained
    lr: 4.0e-3
    validation_share: 0
    <<: &training {batch_size: 32, precision: fp32, cpus: 1, gpus: 0}
  pairs:
    run: pairs
    data: ${inputs}/questions.jsonl
    model: stage:start
    temperature: 0
    <<: &answering {max_tokens: 64, cpus: 1, gpus: 0}
  bridge:
    run: bridge
    data: stage:pairs
    editor: rules
    endpoint: ${endpoint}
    instruction: ${inputs}/instruction.txt
    api_key_env: EFFECT_STUDY_KEY # unset, so that the editor is sent no real key

  # The control: more SFT, on the gold solutions of the same pairs.
  tune-sft: {run: sft, data: "stage:pairs", model: "stage:start", validation_share: 0.06, sweep: {lr: "${sft_rates}"}, <<: *training}
  check-sft: {run: eval, model: "stage:tune-sft", benchmark: ["${inputs}/validation.jsonl"], <<: *answering}
  best-sft: {run: pick, from: "stage:check-sft"}
  sft: {run: sft, like: "stage:best-sft", sweep: {seed: "${seeds}"}}

  tune:
    run: train
    data: stage:bridge
    model: stage:start
    validation_share: 0.06
    sweep: {method: "${methods}", lr: "${rates}"}
    <<: *training
  check: {run: eval, model: "stage:tune", benchmark: ["${inputs}/validation.jsonl"], <<: *answering}
  best: {run: pick, from: "stage:check", per: [method]}
  train: {run: train, like: "stage:best", sweep: {seed: "${seeds}"}}

  test-start: {run: eval, model: "stage:start", benchmark: ["${inputs}/test.jsonl"], <<: *answering}
  test-sft: {run: eval, model: "stage:sft", benchmark: ["${inputs}/test.jsonl"], <<: *answering}
  test: {run: eval, model: "stage:train", benchmark: ["${inputs}/test.jsonl"], <<: *answering}
