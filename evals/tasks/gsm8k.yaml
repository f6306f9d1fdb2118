include: _math.yaml
task: bmc_gsm8k
dataset_kwargs: {benchmark: gsm8k}
