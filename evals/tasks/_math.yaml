include: _common.yaml
generation_kwargs:
  do_sample: false
  temperature: 0.0
  max_gen_toks: 1024
  until: ["### Instruction:", "Below is an instruction"]
metadata: {version: 1, scorer: final_answer}
