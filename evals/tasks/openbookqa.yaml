include: _qa.yaml
task: bmc_openbookqa
dataset_kwargs: {benchmark: openbookqa}
