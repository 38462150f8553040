# Each target creates .venv and installs what it needs. ARGS goes to pytest or to the benchmark.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest
# PoCL takes a third of a second over each kernel, so `make test` gives it a sample, unoptimized.
QUICK_POCL := POCL_EXTRA_BUILD_FLAGS=-cl-opt-disable
# These need PyTorch, and have targets of their own.
APART := --ignore=test/torch_oracle --ignore=test/examples
NEWEST ?= 3.15
PYTHONS ?= 3.11 $(NEWEST)
FREE_THREADED ?= 3.14t
BYTECODE := $(patsubst %,test/frontend/test_%.py,interpreter contract contract_effects constants \
	found_faults jit_interrupts opaque_calls loops loop_lists loop_iterators loop_draws loop_exits)
# Each kind of native code, and all that relies on CPython's insides.
SAMPLE := test/test_sample.py test/test_cpython.py test/test_threads.py test/test_signals.py \
	test/engine/test_in_place.py test/engine/test_memory_pool.py

.PHONY: demo test test-oldest test-pythons stress test-torch test-examples lint bench

demo: $(VENV)/.has-llgrad
	$(BIN)/llgrad demo

test: $(VENV)/.has-test
	$(QUICK_POCL) $(PYTEST) -n 2 $(APART) $(ARGS)
	$(QUICK_POCL) LLGRAD_DEVICE=OPENCL $(PYTEST) -n 2 test/tensor --one-in 6

# What depends on NumPy's version, under the oldest one that pyproject.toml allows.
test-oldest: $(VENV)/.has-test $(VENV)/.has-oldest
	$(QUICK_POCL) PYTHONPATH=$(abspath $(VENV))/oldest $(PYTEST) -n 2 $(APART) \
		-k 'numpy or test_data or test_state or test_sample or test_cpython' $(ARGS)

# What depends on Python's bytecode, under the oldest and the newest version. Then a sample under the
# newest, which gets the newest NumPy, and without the GIL. It needs micromamba.
test-pythons: $(patsubst %,$(VENV)/python%/.has-llgrad,$(PYTHONS) $(NEWEST) $(FREE_THREADED))
	for version in $(PYTHONS); do \
		$(VENV)/python$$version/bin/python -m pytest -n 2 $(BYTECODE) $(ARGS) || exit; \
	done
	$(VENV)/python$(NEWEST)/bin/python -m pytest -n 2 $(SAMPLE) $(ARGS)
	$(VENV)/python$(NEWEST)/bin/python -m pytest -n 2 test/numpy/test_differential.py \
		test/numpy/test_corner_cases.py --one-in 5 $(ARGS)
	$(VENV)/python$(FREE_THREADED)/bin/python -m pytest -n 2 $(SAMPLE) $(ARGS)

stress: $(VENV)/.has-test $(VENV)/.has-ecosystem $(VENV)/.has-torch
	$(PYTEST) -n 2 --dist worksteal -m stress $(APART) $(ARGS)
	LLGRAD_DEVICE=OPENCL $(PYTEST) -n 2 test/tensor test/opencl

# Under pytest's logging, torch.compile writes out every graph. With ARGS='-m stress', all of OpInfo
# and the pretrained models, which download 2 GB.
test-torch: $(VENV)/.has-test $(VENV)/.has-torch $(VENV)/.has-references
	$(PYTEST) -n 2 -p no:logging test/torch_oracle $(ARGS)

# With ARGS='-m stress', the full-size models instead, which download 600 MB.
test-examples: $(VENV)/.has-test $(VENV)/.has-torch $(VENV)/.has-examples $(VENV)/.has-references
	$(QUICK_POCL) $(PYTEST) -n 2 test/examples $(ARGS)

lint: $(VENV)/.has-lint $(VENV)/.has-test
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.has-bench
	$(BIN)/python -m bench $(ARGS)

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit("llgrad needs Python 3.11 or later: try make PYTHON=python3.11" if sys.version_info < (3, 11) else 0)'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-llgrad: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	@touch $@

$(VENV)/.has-torch: | $(BIN)/python
	$(BIN)/python -m pip install --quiet torch==2.13.0
	@touch $@

$(VENV)/.has-oldest: pyproject.toml | $(BIN)/python
	rm -rf $(VENV)/oldest
	$(BIN)/python -m pip install --quiet --no-deps --target $(VENV)/oldest \
		numpy==$$(sed -n 's/.*"numpy>=\([0-9.]*\)".*/\1/p' pyproject.toml)
	@touch $@

# Not every release of safetensors has a free-threaded wheel, and its source needs Rust.
$(VENV)/python%/.has-llgrad: pyproject.toml | $(BIN)/python
	micromamba create --quiet --yes --prefix $(abspath $(@D)) --channel conda-forge pip \
		$(if $(filter %t,$*),python-freethreading=$(*:t=),python=$*)
	$(@D)/bin/python -m pip install --quiet --no-compile --only-binary safetensors \
		--editable '.[testing]' pytest pytest-xdist
	@touch $@

# An extra from pyproject.toml.
$(VENV)/.has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	@touch $@
