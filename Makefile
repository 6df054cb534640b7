# Each target works alone on a fresh clone: it makes the virtual environment, and installs what it needs.
PYTHON ?= python3
TORCH ?= torch==2.13.0
BIN := .venv/$(if $(filter Windows_NT,$(OS)),Scripts,bin)
CHECK_VERSION := import sys; sys.version_info >= (3, 11) or sys.exit( \
	"supple needs Python 3.11 or newer, and $(PYTHON) is %d.%d. Name another, as in: make train PYTHON=python3.11" \
	% sys.version_info[:2])

.PHONY: install train test lint docs test-slow gpu bench

install: .venv/.mujoco

train: .venv/.mujoco
	$(BIN)/supple train Hopper-v5 --stop-at-return 2500

test: .venv/.dev
	$(BIN)/pytest -q -n 2 --dist worksteal

lint: .venv/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/mkdocs build --strict

docs: .venv/.dev
	$(BIN)/mkdocs serve

test-slow: .venv/.dev
	$(BIN)/pytest -q -m slow

gpu: .venv/.dev
	$(BIN)/python -c 'import torch; torch.cuda.init()'  # or the tests would run on a pretend device
	$(BIN)/pytest -q -m gpu
	$(BIN)/python -m benchmarks.gpu

bench: .venv/.bench
	$(BIN)/python -m benchmarks.quick

# A .venv that an older Python made is made anew, and one that was left without pip gets it.
.venv/.%: pyproject.toml
	@$(BIN)/python -c '$(CHECK_VERSION)' 2>/dev/null \
		|| { $(PYTHON) -c '$(CHECK_VERSION)' && $(PYTHON) -m venv --clear .venv; }
	@$(BIN)/python -c 'import pip' 2>/dev/null || $(BIN)/python -m ensurepip --default-pip
	$(BIN)/pip install --quiet --no-compile '$(TORCH)' --editable '.[$*]'
	touch $@
