# Each target creates .venv and installs what it needs. ARGS goes to pytest or to the benchmark.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest
# PoCL takes a third of a second over each kernel, so `make test` gives it a sample, unoptimized.
QUICK_POCL := POCL_EXTRA_BUILD_FLAGS=-cl-opt-disable
# These need PyTorch, and have targets of their own.
APART := --ignore=test/torch_oracle --ignore=test/examples
PYTHONS ?= 3.11 3.15
BYTECODE := $(patsubst %,test/frontend/test_%.py,interpreter contract contract_effects constants \
	found_faults jit_interrupts opaque_calls loops loop_lists loop_iterators loop_draws loop_exits)

.PHONY: demo test test-oldest test-pythons stress test-torch test-examples lint bench

demo: $(VENV)/.has-llgrad
	$(BIN)/llgrad demo

test: $(VENV)/.has-test
	$(QUICK_POCL) $(PYTEST) -n 2 $(APART) $(ARGS)
	$(QUICK_POCL) LLGRAD_DEVICE=OPENCL $(PYTEST) -n 2 test/tensor --one-in 6

# What depends on NumPy's version, under the oldest one that pyproject.toml allows.
test-oldest: $(VENV)/.has-test $(VENV)/.has-oldest
	$(QUICK_POCL) PYTHONPATH=$(abspath $(VENV))/oldest $(PYTEST) -n 2 $(APART) \
		-k 'numpy or test_data or test_state' $(ARGS)

# What depends on Python's bytecode, under the oldest and the newest version. It needs micromamba.
test-pythons: $(foreach version,$(PYTHONS),$(VENV)/python$(version)/.has-llgrad)
	for version in $(PYTHONS); do \
		$(VENV)/python$$version/bin/python -m pytest -n 2 $(BYTECODE) $(ARGS) || exit; \
	done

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

$(VENV)/python%/.has-llgrad: pyproject.toml | $(BIN)/python
	micromamba create --quiet --yes --prefix $(abspath $(@D)) --channel conda-forge python=$* pip
	$(@D)/bin/python -m pip install --quiet --editable '.[testing]' pytest pytest-xdist
	@touch $@

# An extra from pyproject.toml.
$(VENV)/.has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	@touch $@
