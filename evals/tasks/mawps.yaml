include: _math.yaml
task: bmc_mawps
dataset_kwargs: {benchmark: mawps}
