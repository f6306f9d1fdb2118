custom_dataset: !function evals.tasks.hooks.load
process_results: !function evals.tasks.hooks.score
test_split: test
output_type: generate_until
num_fewshot: 0
doc_to_text: prompt
doc_to_target: gold
metric_list:
  - {metric: exact_match, aggregation: mean, higher_is_better: true}
