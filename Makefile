PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
export PATH := $(abspath $(BIN)):$(PATH)
# Modules are compiled when they are first imported, and the tests start Python hundreds of times.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup demo test test-long test-gpu lint benchmark

setup: $(VENV)/installed

$(VENV)/installed: requirements.txt setup.cfg
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --no-compile -r requirements.txt
	$(BIN)/python -m pip install --quiet --no-deps --editable .
	touch $@

# On the CPU, so that it also runs on a machine with fewer than eight GPUs.
demo: setup
	$(BIN)/mpirun -np 8 $(BIN)/python -m pretrain --device cpu

test: setup
	$(BIN)/python -m pytest -n 2 --dist worksteal

test-long: setup
	$(BIN)/python -m pytest -m long --timeout 3600

test-gpu: setup
	$(BIN)/python -c "import sys, torch; torch.cuda.is_available() or sys.exit('there is no CUDA device')"
	$(BIN)/python -m pytest -m gpu
	$(BIN)/python -m benchmarks.speed --device cuda $(BENCHMARK_INPUT)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict pretrain
	$(BIN)/lint-imports

BENCHMARK_INPUT = $(if $(DATA),--data "$$DATA") $(if $(SENTENCES),--sentences "$$SENTENCES")

benchmark: setup
	$(BIN)/python -m benchmarks.speed $(BENCHMARK_INPUT)
