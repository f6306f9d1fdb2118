include: _common.yaml
gen_prefix: "Let's think step by step.\n"
generation_kwargs:
  do_sample: false
  temperature: 0.0
  max_gen_toks: 512
  # A model that runs on past its answer would start to invent the next question.
  until: ["### Instruction:", "Below is an instruction"]
metadata: {version: 1, scorer: stated_option}
