# Each target works alone on a fresh clone: it makes the virtual environment, and installs what it needs.
PYTHON ?= python3
TORCH ?= torch==2.13.0
BIN := .venv/$(if $(filter Windows_NT,$(OS)),Scripts,bin)

.PHONY: install train test lint test-slow gpu bench

install: .venv/.mujoco

train: .venv/.mujoco
	$(BIN)/supple train Hopper-v5 --stop-at-return 2500

test: .venv/.dev
	$(BIN)/pytest -q -n 2

lint: .venv/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

test-slow: .venv/.dev
	$(BIN)/pytest -q -m slow

gpu: .venv/.dev
	$(BIN)/python -c 'import torch; torch.cuda.init()'  # or the tests would run on a pretend device
	$(BIN)/pytest -q -m gpu
	$(BIN)/python -m benchmarks.gpu

bench: .venv/.bench
	$(BIN)/python -m benchmarks.quick

.venv/.%: pyproject.toml
	test -d .venv || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile '$(TORCH)' --editable '.[$*]'
	touch $@
