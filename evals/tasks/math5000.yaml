include: _math.yaml
task: bmc_math5000
dataset_kwargs: {benchmark: math5000}
