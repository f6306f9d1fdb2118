include: _math.yaml
task: bmc_tabmwp
dataset_kwargs: {benchmark: tabmwp}
