# ONNX Runtime, which the tests need, has no build for a later Python than .python-version's.
PYTHON ?= $(or $(shell command -v python$(shell cat .python-version)),python3)
BIN := .venv/bin

.PHONY: install demo test bench gpu

install: .venv/.installed

demo: .venv/.installed
	$(BIN)/largemargin train digits --out runs/demo --overwrite

test: .venv/.dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

bench: .venv/.dev-installed
	$(BIN)/python -m benchmarks --write

# Everything that needs an NVIDIA GPU: the tests on the real kernels, then the benchmark.
gpu: .venv/.dev-installed
	$(BIN)/python -c "import torch; torch.cuda.init()"
	$(BIN)/pip install --quiet --editable ".[gpu-peers]"
	$(BIN)/pytest
	$(BIN)/python -m benchmarks --write

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/.dev-installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@ .venv/.installed
