PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: install run test test-all test-core test-gpu test-wheel bench bench-gpu lint

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt torch
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[deepspeed,dev]'
	touch $@

run: install
	$(BIN)/launch +model=tiny parallel.mp=4

test: install
	$(BIN)/pytest

test-all: install
	$(BIN)/pytest -m ''

# What depends most on the versions of torch and transformers. For another environment: make test-core BIN=its/bin
test-core:
	$(BIN)/pytest tests/plugins tests/comm tests/cluster tests/verification tests/training/test_step.py \
		tests/training/test_checkpointing.py tests/planning/test_against_runs.py tests/jobs/test_train.py

# Needs one GPU. Parity of every axis runs on NCCL where each rank has a GPU, and otherwise on gloo with ranks sharing.
test-gpu: install
	LAUNCHER_TEST_DEVICE=cuda $(BIN)/pytest tests/gpu tests/plugins tests/training/test_step.py \
		-k 'test_cuda.py or one_process or half_precision'

# The wheel, away from the checkout. It borrows only the dependencies from the venv.
test-wheel: install
	set -e; scratch=$$(mktemp -d); trap 'rm -rf "$$scratch"' EXIT; \
	mkdir "$$scratch/source"; cp -r pyproject.toml README.md launcher conf plugins "$$scratch/source"; \
	$(BIN)/pip install --quiet --no-deps --target "$$scratch/site" "$$scratch/source"; \
	packages=$$($(BIN)/python -c 'import site; print(site.getsitepackages()[0])'); cd "$$scratch"; \
	PYTHONPATH="$$scratch/site:$$packages" $(CURDIR)/$(BIN)/python -S site/bin/launch parallel.mp=2 train.steps=2

bench: install
	$(BIN)/python -m benchmarks.step_time
	$(BIN)/python -m benchmarks.step_time --model smollm2_135m --rounds 3
	$(BIN)/python -m benchmarks.whole_runs

bench-gpu: install
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[bench-gpu]'
	$(BIN)/python -m benchmarks.gpu

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
