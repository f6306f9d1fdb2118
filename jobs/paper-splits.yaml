description: >
  The paper's edit-distance splits: four methods, each trained on each sixth of the pairs, from the
  closest to the farthest apart.
hardware: Eight 80 GB GPUs and the gpu extra (calculated, not measured).
departures: >
  The paper's editor and judge, gpt-4-0125-preview and gpt-4-1106-preview, are retired, so you name them,
  and win rates do not compare with the published ones.
baseline: dpo

vars:
  data: HuggingFaceH4/ultrafeedback_binarized
  split: train_prefs
  model: princeton-nlp/Llama-3-Base-8B-SFT
  editor: ???  # the name that the endpoint knows
  endpoint: ???  # the key is read from OPENAI_API_KEY
  judge: ???  # it must return top_logprobs
  judge_endpoint: ???
  benchmark: [alpacaeval2]

stages:
  bridge:
    run: bridge
    data: ${data}
    split: ${split}
    task: instruction
    editor: ${editor}
    endpoint: ${endpoint}
  train:
    run: train
    data: stage:bridge
    model: ${model}
    beta: 0.01
    delta: 2
    workers: 8
    sweep:
      method: [dpo, dpo-mc, dpo-bc, dpo-bmc]
      distance_split: [1/6, 2/6, 3/6, 4/6, 5/6, 6/6]
  after:
    run: eval
    model: stage:train
    benchmark: ${benchmark}
    judge: ${judge}
    judge_endpoint: ${judge_endpoint}
