include: _math.yaml
task: bmc_math
dataset_kwargs: {benchmark: math}
