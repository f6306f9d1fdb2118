include: _qa.yaml
task: bmc_qasc
dataset_kwargs: {benchmark: qasc}
