PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: install demo test test-slow lint check-vllm docs bench

install: $(INSTALLED)

# torch goes in first and alone: resolved with the rest, pip would take a newer build of several GB.
$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt torch
	$(BIN)/pip install --quiet -c constraints.txt -e '.[dev]'
	touch $@

demo: install
	$(BIN)/bmc run quickstart

test: install
	$(BIN)/pytest -q

test-slow: install
	$(BIN)/pytest -q -m slow --durations=10

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

check-vllm: install
	tests/generation/check_vllm.sh

docs: install
	$(BIN)/python -m bmc_platform.cli.reference > docs/settings.md

# DATA is a folder of public data sets: see docs/speed.md.
bench: install
	$(BIN)/python benchmarks/train.py $(DATA)/preferences
	$(BIN)/python benchmarks/prepare.py $(DATA)/preferences/ultrafeedback_flat.jsonl
	$(BIN)/python benchmarks/generate.py $(DATA)
	$(BIN)/python benchmarks/commands.py $(DATA)
	$(BIN)/python -m benchmarks.endpoint
