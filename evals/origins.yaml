# Each benchmark file: its place in a data folder, its pinned origin, and the SHA-256 of its plain bytes.
ecqa/test.jsonl:
  url: https://raw.githubusercontent.com/YJiangcm/BMC/958d49e54778ed41e15bb65c0a4184b04df7933b/eval/QA/ECQA/data/test.jsonl
  sha256: f0dda3bf9595e066e5b2f355c665bb0b7ca4d679dee609ceff68abdc10e81ea6
qasc/test.jsonl:
  url: https://raw.githubusercontent.com/YJiangcm/BMC/958d49e54778ed41e15bb65c0a4184b04df7933b/eval/QA/QASC/data/test.jsonl
  sha256: cbbfc699e372c0576845c6358e408af6aff817aab406027a9aa33f15a84a0db7
openbookqa/test.jsonl:
  url: https://raw.githubusercontent.com/YJiangcm/BMC/958d49e54778ed41e15bb65c0a4184b04df7933b/eval/QA/OpenbookQA/data/test.jsonl
  sha256: b506a1e33656bfbf649998a99a6607e2efc0e920b5ea03fcd63e80d72dae9a1e
strategyqa/dev.json:
  url: https://raw.githubusercontent.com/eladsegal/strategyqa/1ba1e97452e189569357876f2854b01357ffbe37/data/strategyqa/dev.json
  sha256: 0d94842ffb022db8fd5ecd2168b785d5cf67f6faf64f665476bad544a3eb9dde
gsm8k/test.jsonl:
  url: https://raw.githubusercontent.com/openai/grade-school-math/3101c7d5072418e28b9008a6636bde82a006892c/grade_school_math/data/test.jsonl
  sha256: 3730d312f6e3440559ace48831e51066acaca737f6eabec99bccb9e4b3c39d14
math/test.jsonl:
  url: https://raw.githubusercontent.com/YJiangcm/BMC/958d49e54778ed41e15bb65c0a4184b04df7933b/eval/math/eval/data/math-oai/test.jsonl
  sha256: 35dc41080a3680858b27fa7e0533d2d547825316fc5dafe5d316f4ccc5a06132
mawps/test.jsonl:
  url: https://raw.githubusercontent.com/YJiangcm/BMC/958d49e54778ed41e15bb65c0a4184b04df7933b/eval/math/eval/data/mawps/test.jsonl
  sha256: 00ffe31161be8623a3d36741830edbba87a3aee0109f693810fe40b9d5d91b8b
tabmwp/problems_test1k.json:
  url: https://raw.githubusercontent.com/lupantech/PromptPG/7cf61b1bec07222fc24b4f5a1410911f77c2d2c9/data/tabmwp/problems_test1k.json
  sha256: bf34a84d359c48ba8f401c49f65363858a8a63530921d319b175550e1f352f69
alpacaeval2/gpt4_1106_preview_outputs.json:
  url: https://raw.githubusercontent.com/tatsu-lab/alpaca_eval/cd543a149df89434d8a54582c0151c0b945c3d20/results/gpt4_1106_preview/model_outputs.json
  sha256: 83db546b872ddebee8965fd05fa48461ee3c32bc695c62fb57f2d214ff741ec4
arenahard/question.jsonl:
  url: https://raw.githubusercontent.com/lmarena/arena-hard-auto/b88a301e1b9abca0fe37458ed69e0bbb35b09a69/data/arena-hard-v0.1/question.jsonl
  sha256: 4daad38811161c3ba5c248f26b90c3cef89634f4c772002ed9138c1e13f63e9f
arenahard/gpt-4-0314.jsonl:
  url: https://raw.githubusercontent.com/lmarena/arena-hard-auto/b88a301e1b9abca0fe37458ed69e0bbb35b09a69/data/arena-hard-v0.1/model_answer/gpt-4-0314.jsonl
  sha256: 245109b8fe7c3bef0304f1c559d29da377f97f61535ad1170b46a61a08eb9ac7
arenahard/judge_config.yaml:
  url: https://raw.githubusercontent.com/lmarena/arena-hard-auto/7f1b7f5dd6ce53e1f8530220ceb452b7019a8056/config/judge_config.yaml
  sha256: 8f6e2a641676ae1453ae6be149b549d92b739564a23a8db27b86c50999fa607e

# These checksums come from public records of the files, not from a download.
alpacaeval2/df_gamed.csv:
  url: https://huggingface.co/datasets/tatsu-lab/alpaca_eval/resolve/2edc6fad8be6b14ea7230aabfd08188da6b8b814/df_gamed.csv
  sha256: 97aeec3f1c7de6dee6fd31fe66f1702623f4614c3efe1c6fc5f4927cd5fd674d
math5000/algebra.parquet:
  url: https://huggingface.co/datasets/EleutherAI/hendrycks_math/resolve/21a5633873b6a120296cce3e2df9d5550074f4a3/algebra/test-00000-of-00001.parquet
  sha256: 0e04a850dac9cfc758eac0c80afd2d0cc65e29ea72f916c8ac1045b12af937f5
math5000/counting_and_probability.parquet:
  url: https://huggingface.co/datasets/EleutherAI/hendrycks_math/resolve/21a5633873b6a120296cce3e2df9d5550074f4a3/counting_and_probability/test-00000-of-00001.parquet
  sha256: c324818949c75a6227c0328a8499d58023cbbf6757cfc1736f5ab24cc8d87966
math5000/geometry.parquet:
  url: https://huggingface.co/datasets/EleutherAI/hendrycks_math/resolve/21a5633873b6a120296cce3e2df9d5550074f4a3/geometry/test-00000-of-00001.parquet
  sha256: 98720f3a8134ad9784fd8951195245264495df03ffc5c9485a9a54ff5ae2431a
math5000/intermediate_algebra.parquet:
  url: https://huggingface.co/datasets/EleutherAI/hendrycks_math/resolve/21a5633873b6a120296cce3e2df9d5550074f4a3/intermediate_algebra/test-00000-of-00001.parquet
  sha256: e859f72486c951c2017da880541ca729940eaa986b0364eb23e238983df9bfeb
math5000/number_theory.parquet:
  url: https://huggingface.co/datasets/EleutherAI/hendrycks_math/resolve/21a5633873b6a120296cce3e2df9d5550074f4a3/number_theory/test-00000-of-00001.parquet
  sha256: ba156c9c9fa2040836ba12135fd964e6e67d6bccd8c469ec4a3ad941f8f6fbe9
math5000/prealgebra.parquet:
  url: https://huggingface.co/datasets/EleutherAI/hendrycks_math/resolve/21a5633873b6a120296cce3e2df9d5550074f4a3/prealgebra/test-00000-of-00001.parquet
  sha256: 301e5d8ade5c7b5038032532e498bdc9dca799e7f1061a63f2e7d980803240cc
math5000/precalculus.parquet:
  url: https://huggingface.co/datasets/EleutherAI/hendrycks_math/resolve/21a5633873b6a120296cce3e2df9d5550074f4a3/precalculus/test-00000-of-00001.parquet
  sha256: da37474ba3761ae5727af3844a7ba963a735bd6a14c65e6137593669a4fe3b9c
