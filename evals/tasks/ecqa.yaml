include: _qa.yaml
task: bmc_ecqa
dataset_kwargs: {benchmark: ecqa}
