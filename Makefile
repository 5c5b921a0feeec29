PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
export PATH := $(abspath $(BIN)):$(PATH)
# Modules are compiled when they are first imported, and the tests start Python hundreds of times.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup demo test test-long gpu test-gpu test-gpu-1 test-gpu-2 test-gpu-3 test-gpu-4 lint benchmark

setup: $(VENV)/installed

$(VENV)/installed: requirements.txt setup.cfg
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --no-compile -r requirements.txt
	$(BIN)/python -m pip install --quiet --no-deps --editable .
	touch $@

demo: setup
	$(BIN)/mpirun -np 8 $(BIN)/python -m pretrain

test: setup
	$(BIN)/python -m pytest -n 2 --dist worksteal

test-long: setup
	$(BIN)/python -m pytest -m long --timeout 3600

# The stages, the most valuable first. Each runs alone, too.
test-gpu: test-gpu-1 test-gpu-2 test-gpu-3 test-gpu-4
ON_GPU = $(BIN)/python -m pytest -q -p tests.gpu.table

gpu: setup
	@$(BIN)/python -c "import sys, torch; torch.cuda.is_available() or sys.exit('there is no CUDA device')"

test-gpu-1: gpu
	$(ON_GPU) -m 'gpu(stage=1)'

test-gpu-2: gpu
	$(ON_GPU) -m 'gpu and not gpu(stage=1) and not gpu(stage=3)' -n 6 --dist worksteal

test-gpu-3: gpu
	$(ON_GPU) -m 'gpu(stage=3)'

test-gpu-4: gpu
	$(BIN)/python -m benchmarks.speed --device cuda --cases base scaling $(BENCHMARK_INPUT)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict pretrain
	$(BIN)/lint-imports

BENCHMARK_INPUT = $(if $(DATA),--data "$$DATA") $(if $(SENTENCES),--sentences "$$SENTENCES")

benchmark: setup
	$(BIN)/python -m benchmarks.speed $(BENCHMARK_INPUT)
