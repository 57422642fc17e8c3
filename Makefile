PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready

.PHONY: setup demo test lint bench bench-gpu bench-ops gpu-pack gpu-check checksums constraints

setup: $(READY)

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet -c constraints.txt -e '.[dev]'
	@# Apart, for the one test that needs it: wherever PEFT finds it, it imports it, which takes a second.
	$(BIN)/python -m pip install --quiet -c constraints.txt --no-deps --upgrade --target $(VENV)/4bit bitsandbytes
	touch $@

demo: $(READY)
	$(BIN)/python -m cl_sweep experiment=demo launcher=local $(ARGS)
	$(BIN)/python analysis/make_tables.py outputs/demo --report --brief

# The many processes that the tests start would otherwise each compile the package.
test: $(READY)
	PYTHONDONTWRITEBYTECODE= OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 --dist worksteal $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(READY)
	$(BIN)/python -m benchmarks $(ARGS)

bench-gpu: $(READY)
	$(BIN)/python -m benchmarks --gpu $(ARGS)

bench-ops: $(READY)
	$(BIN)/python -m benchmarks.operations $(ARGS)

gpu-pack: $(READY)
	$(BIN)/python -m benchmarks.pack $(ARGS)

# With the machine's own Python, since nothing can be installed there.
gpu-check:
	$(PYTHON) -m benchmarks.gpu_check $(ARGS)

# After an edit to a built-in method or schedule. If its results change, raise its `version` too.
checksums: $(READY)
	$(BIN)/python -m cl_sweep.plugins.identity

# Pins what is installed now. Without its build suffix, the pin of torch fits CPU and CUDA builds alike.
constraints:
	PYTHONPATH=$(VENV)/4bit $(BIN)/python -m pip freeze --exclude-editable | sed 's/+.*//' | grep -Ev '^(nvidia-|cuda-|triton)' > constraints.txt
