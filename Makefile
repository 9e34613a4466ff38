# Each target sets up .venv first. To use an environment that already has the dependencies: make test PYTHON=python
PYTHON ?= .venv/bin/python
SETUP := $(if $(filter .venv/bin/python,$(PYTHON)),.venv/installed)
PYTEST := $(PYTHON) -m pytest -q -n auto --maxprocesses 16 --dist loadgroup --timeout 900

export PYTHONPATH := src$(if $(PYTHONPATH),:$(PYTHONPATH))
# pip would compile thousands of modules that nothing imports. Python caches those that are used.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo lint sanitize stress test test-all test-gpu test-old-nvrtc test-programs test-vllm

demo: $(SETUP)
	$(PYTHON) -m sparsetile demo

lint: $(SETUP)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy
	$(PYTHON) -c 'import sys, importlinter.cli; sys.exit(importlinter.cli.lint_imports(no_cache=True, no_logo=True))'

# The GPU is hidden, so that this means the same on every machine: Triton's kernels run in its interpreter.
test: lint
	CUDA_VISIBLE_DEVICES= $(PYTEST) -m "not exhaustive"

test-all: lint
	CUDA_VISIBLE_DEVICES= $(PYTEST)

# PyTorch's builds for CUDA 12 bring an NVRTC whose ptxas serialises GEMMs more readily. These tests fail if it does.
OLD_NVRTC ?= 12.8.93
test-old-nvrtc: $(SETUP)
	test -d .venv/nvrtc-$(OLD_NVRTC) || $(PYTHON) -m pip install --quiet --no-deps --target .venv/nvrtc-$(OLD_NVRTC) \
		"cuda-bindings==12.9.*" nvidia-cuda-nvrtc-cu12==$(OLD_NVRTC)
	$(PYTHON) -m tests.ops.attention.hopper.old_nvrtc .venv/nvrtc-$(OLD_NVRTC) -q -k "False-False-False" -m "not exhaustive"

test-programs: $(SETUP)
	$(PYTHON) tests/programs/check.py

test-vllm: $(SETUP)
	$(PYTHON) tests/integrations/vllm/engine/run.py

# A signal cannot interrupt the wait for a kernel that hangs, so timeouts use a thread.
test-gpu: $(SETUP)
	$(PYTHON) -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else "PyTorch sees no CUDA GPU")'
	$(PYTEST) --timeout-method thread -m "not large and not exhaustive"
	$(PYTHON) -m pytest -q --timeout 900 --timeout-method thread -m large

stress: export STRESS_CASES ?= 5000
stress: $(SETUP)
	$(PYTEST) --timeout-method thread tests/stress/test_differential.py tests/stress/test_saved_layers.py

# The first run compiles the kernels in parallel. Without PyTorch's allocator, memcheck sees where each tensor ends.
sanitize: $(SETUP)
	$(PYTHON) -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else "PyTorch sees no CUDA GPU")'
	$(PYTEST) --timeout-method thread tests/stress/test_bounds.py -k guarded
	PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool memcheck --padding 4096 --report-api-errors no \
		--error-exitcode 1 $(PYTHON) -m pytest -q --timeout 900 --timeout-method thread tests/stress/test_bounds.py -k bare

.venv/installed: pyproject.toml
	python3 -m venv .venv
	.venv/bin/python -m pip install --quiet --no-compile --editable ".[dev]"
	touch $@
