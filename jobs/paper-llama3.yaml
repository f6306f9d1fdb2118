description: The paper's instruction-following experiment on Llama-3, with every baseline.
hardware: Eight 80 GB GPUs and the gpu extra (calculated, not measured).
departures: >
  The paper's editor and judge, gpt-4-0125-preview and gpt-4-1106-preview, are retired, so you name them,
  and win rates do not compare with the published ones.
  Each baseline's grid is decided on 2% of the pairs, held out. The instructions to the editor, and the
  details of DPO-CW and DPO-EW, are our own.
baseline: dpo

vars:
  data: HuggingFaceH4/ultrafeedback_binarized
  split: train_prefs
  model: princeton-nlp/Llama-3-Base-8B-SFT
  editor: ???  # the name that the endpoint knows
  endpoint: ???  # the key is read from OPENAI_API_KEY
  judge: ???  # it must return top_logprobs
  judge_endpoint: ???

stages:
  bridge:
    run: bridge
    data: ${data}
    split: ${split}
    task: instruction
    editor: ${editor}
    endpoint: ${endpoint}
  continued:
    run: pairs
    loser: continued
    data: stage:bridge
    model: ${model}
  weighted:
    run: weigh
    data: stage:bridge
    editor: ${editor}
    endpoint: ${endpoint}
  train:
    run: train
    data: stage:bridge
    model: ${model}
    beta: 0.01
    delta: 2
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
    model: ${model}
    benchmark: [alpacaeval2, arenahard]
    judge: ${judge}
    judge_endpoint: ${judge_endpoint}
  after:
    run: eval
    model: stage:best
    benchmark: [alpacaeval2, arenahard]
    judge: ${judge}
    judge_endpoint: ${judge_endpoint}
