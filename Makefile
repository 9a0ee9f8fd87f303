PYTHON ?= python3
BIN := .venv/bin
# With an NVIDIA driver, install the CuPy that matches it. Override with CUDA=12, CUDA=13 or CUDA= (none).
CUDA ?= $(shell nvidia-smi 2>/dev/null | sed -n 's/.*CUDA Version: *\(1[23]\).*/\1/p')
GPU := $(if $(CUDA),.venv/with-cuda$(CUDA))
# Test processes. The GPU tests measure the card's memory, so they need it to themselves.
JOBS ?= $(if $(CUDA),0,2)
ifneq ($(CUDA),)
.NOTPARALLEL:
endif

.PHONY: demo test test-slow check lab

demo: .venv/with-paddle $(GPU)
	$(BIN)/thinklab sweep --model demo --data demo --limit 100 \
		--thinking 0,16,32,64,96,128,192,none --response 16,24,none --out results/demo

# Bytecode is kept, or each of the many processes that the tests start would compile PyTorch and pandas again.
PYTEST := PYTHONDONTWRITEBYTECODE= OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses $(JOBS) --dist loadfile --no-loadscope-reorder

test: check
	$(PYTEST) -m 'not slow'

test-slow: .venv/with-test $(GPU)
	$(PYTEST) -m slow

check: .venv/with-test $(GPU)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# It serves the whole repository, so that the notebooks' links to the manual work.
lab: .venv/with-paddle .venv/with-notebooks $(GPU)
	$(BIN)/jupyter lab --allow-root --LabApp.default_url=/lab/tree/notebooks/01-quickstart.ipynb

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "thinklab needs Python 3.11 or newer: set PYTHON=")'
	$(PYTHON) -m venv .venv

.venv/with-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile --editable '.[$*]'
	touch $@
