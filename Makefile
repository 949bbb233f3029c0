PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
DEVICE ?= cuda
EXISTING := $(if $(and $(filter file,$(origin PYTHON)),$(wildcard $(BIN)/python)),$(BIN)/python,$(PYTHON))

.PHONY: install run test test-all test-core test-gpu test-wheel bench bench-gpu lint

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt torch
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[deepspeed,dev]'
	touch $@

run: install
	$(BIN)/launch +model=tiny parallel.mp=4

# Most tests spend their time in one process, so two run at once. A file's tests stay together for its fixtures.
test: install
	$(BIN)/pytest --numprocesses 2 --dist loadfile

test-all: install
	$(BIN)/pytest -m ''

# What depends most on the versions of torch and transformers. For another environment: make test-core BIN=its/bin
test-core:
	$(BIN)/pytest tests/plugins tests/attention tests/comm tests/cluster tests/verification tests/training/test_step.py \
		tests/training/test_compile.py tests/training/test_recompute.py \
		tests/training/test_checkpointing.py tests/planning/test_against_runs.py tests/jobs/test_train.py

# These two install nothing. They use PYTHON if it is given, or else .venv if it exists, or else python3.
# DEVICE=cpu rehearses them without a GPU.
test-gpu:
	LAUNCHER_TEST_DEVICE=$(DEVICE) HF_HUB_OFFLINE=1 timeout --signal=INT 590 $(EXISTING) -m pytest tests/gpu -v

bench-gpu:
	HF_HUB_OFFLINE=1 $(EXISTING) -m benchmarks.gpu $(if $(filter cpu,$(DEVICE)),--device cpu --tiny --tokens 64)

# The wheel, away from the checkout. It borrows only the dependencies from the venv.
test-wheel: install
	set -e; scratch=$$(mktemp -d); trap 'rm -rf "$$scratch"' EXIT; \
	mkdir "$$scratch/source"; cp -r pyproject.toml README.md launcher conf plugins "$$scratch/source"; \
	$(BIN)/pip install --quiet --no-deps --target "$$scratch/site" "$$scratch/source"; \
	packages=$$($(BIN)/python -c 'import site; print(site.getsitepackages()[0])'); cd "$$scratch"; \
	PYTHONPATH="$$scratch/site:$$packages" $(CURDIR)/$(BIN)/python -S site/bin/launch parallel.mp=2 train.steps=2

bench: install
	$(BIN)/python -m benchmarks.fine_tuning
	$(BIN)/python -m benchmarks.step_time
	$(BIN)/python -m benchmarks.step_time --model smollm2_135m --rounds 3
	$(BIN)/python -m benchmarks.savings
	$(BIN)/python -m benchmarks.tables
	$(BIN)/python -m benchmarks.whole_runs

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
