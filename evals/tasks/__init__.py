"""The QA and math benchmarks as lm-eval tasks: `lm_eval --include_path` takes this folder."""
