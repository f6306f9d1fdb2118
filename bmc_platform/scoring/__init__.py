"""The stages that join served checkpoints to the benchmarks in `evals`."""
