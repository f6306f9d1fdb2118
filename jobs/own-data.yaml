description: >
  Does BMC beat DPO on your data? Bridges your pairs with an editor behind an API, trains DPO and
  DPO-BMC on the same rows, and scores both and the starting model. The key is read from OPENAI_API_KEY.
hardware: Whatever your model needs for training (docs/training.md). The editor needs none.
baseline: dpo

vars:
  data: ???  # your preference file
  model: ???
  editor: ???  # the name that the endpoint knows
  endpoint: ???  # such as https://api.openai.com/v1
  benchmark: [gsm8k]  # or your own file of questions and answers
  seeds: [0]  # three or more also measure the noise between seeds

stages:
  bridge:
    run: bridge
    data: ${data}
    editor: ${editor}
    endpoint: ${endpoint}
  train:
    run: train
    data: stage:bridge
    model: ${model}
    sweep:
      method: [dpo, dpo-bmc]
      seed: ${seeds}
  before:
    run: eval
    model: ${model}
    benchmark: ${benchmark}
  after:
    run: eval
    model: stage:train
    benchmark: ${benchmark}
