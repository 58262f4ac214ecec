# Every target sets up what it needs: uv in .tools, and the packages, without TensorFlow, in .venv.
PYTHON ?= python3
VENV ?= .venv
UV ?= .tools/bin/uv
# For an accelerator: EXTRA=cuda, EXTRA=cuda12 or EXTRA=tpu.
EXTRA ?=
ARGS ?=
# pip installs this, unless UV_TORCH_BACKEND names a build for uv to fetch, such as cpu.
TORCH ?= torch==2.13.0

BIN = $(VENV)/bin
# Two workers fill two cores, so BLAS threads would only spin against each other. glibc keeps what
# is freed, since mapping the pages of large arrays anew can take a fifth of the time.
KEEP_MEMORY = MALLOC_ARENA_MAX=1 MALLOC_MMAP_MAX_=0 MALLOC_TRIM_THRESHOLD_=1073741824
PYTEST = OPENBLAS_NUM_THREADS=1 $(KEEP_MEMORY) $(BIN)/pytest -q -n 2 --dist worksteal
ready = $(VENV)/.ready-$(1)-$(EXTRA)

.PHONY: demo test test-long test-torch lint docs bench bench-torch bench-peers wheel
.PRECIOUS: $(call ready,%)

demo: $(call ready,base)
	$(BIN)/ntkspec reproduce $(ARGS)

test: $(call ready,test)
	$(PYTEST) --ignore tests/pytorch -m "not long" $(ARGS)

test-long: $(call ready,test)
	$(PYTEST) --ignore tests/pytorch -m "long or as_shipped" --as-shipped $(ARGS)

test-torch: $(call ready,test) $(VENV)/.torch
	$(PYTEST) tests/pytorch $(ARGS)

lint: $(call ready,lint)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(call ready,docs) $(VENV)/.torch
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/sphinx-build -q -W --keep-going docs docs/_build/html

bench: $(call ready,bench)
	$(BIN)/python -m benchmarks $(ARGS)

bench-torch: $(VENV)/.torch $(call ready,bench) $(call ready,bench-torch)
	$(BIN)/python -m benchmarks $(or $(ARGS),torch-products torch-kernel torch-layers torch-layers-memory torch-pretrained)

bench-peers: $(VENV)/.torch $(call ready,bench) $(call ready,bench-peers)
	$(BIN)/python -m benchmarks $(or $(ARGS),race-burgers race-convection race-allen race-kovasznay race-poisson)

wheel: | $(filter .tools/%,$(UV))
	$(UV) build --quiet --wheel --clear --python $(PYTHON)

.tools/bin/uv:
	$(PYTHON) -m venv .tools
	.tools/bin/python -m pip install --quiet "uv>=0.9.18"

$(VENV)/pyvenv.cfg: | $(filter .tools/%,$(UV))
	$(UV) venv --quiet --python $(PYTHON) $(VENV)

$(VENV)/.torch: $(VENV)/pyvenv.cfg | .tools/bin/uv
ifdef UV_TORCH_BACKEND
	$(UV) pip install --quiet --python $(VENV) "$(TORCH)"
else
	.tools/bin/python -m pip --python $(BIN)/python install --quiet "$(TORCH)"
endif
	@touch $@

$(call ready,%): pyproject.toml $(VENV)/pyvenv.cfg | $(filter .tools/%,$(UV))
	$(UV) pip install --quiet --compile-bytecode --python $(VENV) \
		--editable ".$(if $(EXTRA),[$(EXTRA)])" $(if $(filter-out base,$*),--group $*)
	@touch $@
