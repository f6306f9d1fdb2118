include: _qa.yaml
task: bmc_strategyqa
dataset_kwargs: {benchmark: strategyqa}
