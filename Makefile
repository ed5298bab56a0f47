PYTHON ?= python3

VENV := .venv
BIN := $(VENV)/bin
DEPENDENCIES := $(VENV)/.dependencies-installed
EXTRAS := examples mlflow openfhe paillier ray server transformers
INSTALL := $(BIN)/uv pip install --python $(BIN)/python --requirements pyproject.toml
OPENFHE_VENV := .venv-openfhe
OPENFHE_BIN := $(OPENFHE_VENV)/bin
EXTENSION := hemm_torch/_native.abi3.so
CRATE := --manifest-path native/Cargo.toml
# Folders are listed too, so that deleting a source file also causes a rebuild.
CRATE_SOURCES := native/Cargo.toml native/Cargo.lock $(shell find native/src)

.PHONY: setup demo bench gpu test test-examples test-long test-native test-openfhe test-install lint

setup: $(DEPENDENCIES) $(EXTENSION)

demo: $(EXTENSION)
	$(BIN)/python -m examples.mnist $(ARGS)

bench: setup $(OPENFHE_VENV)/.dependencies-installed
	$(BIN)/python -m experiments headline $(ARGS)

gpu: setup
	$(BIN)/python -m experiments gpu $(ARGS)

# The test rings are too small for threads to help, so the cores go to separate workers.
PYTEST := -m pytest --numprocesses auto --maxprocesses 4 --dist worksteal
test test-examples test-openfhe: export OMP_NUM_THREADS := 1
# Without bytecode, every process that a test starts takes seconds longer to import PyTorch.
unexport PYTHONDONTWRITEBYTECODE

test: setup
	$(BIN)/python $(PYTEST) --ignore tests/examples $(ARGS)

test-examples: setup
	$(BIN)/python $(PYTEST) tests/examples $(ARGS)

# One at a time, since a bootstrap at 128 bits takes gigabytes.
test-long: setup
	$(BIN)/python -m pytest -m long $(ARGS)

test-native:
	cargo test $(CRATE)

# Python 3.10 also has an older TenSEAL. The import comes first because the tests would skip OpenFHE without it.
test-openfhe: $(EXTENSION) $(OPENFHE_VENV)/.dependencies-installed
	$(OPENFHE_BIN)/python -c "from hemm_torch.backends.openfhe.library import library; library()"
	$(OPENFHE_BIN)/python $(PYTEST) -k "openfhe or seal" --ignore tests/examples $(ARGS)

test-install: $(DEPENDENCIES)
	PATH="$(CURDIR)/$(BIN):$$PATH" .ci/test-install

lint: $(DEPENDENCIES)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	cargo fmt $(CRATE) --check
	PYO3_PYTHON="$(CURDIR)/$(BIN)/python" cargo clippy $(CRATE) --all-targets --all-features -- -D warnings

# pip fetches only uv, which installs PyTorch many times faster.
$(BIN)/uv:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet uv

$(VENV)/.demo-installed: pyproject.toml | $(BIN)/uv
	$(INSTALL) --extra demo "maturin>=1.9,<2"
	touch $@

$(DEPENDENCIES): $(VENV)/.demo-installed
	$(INSTALL) --extra dev
	for extra in $(EXTRAS); do \
		$(INSTALL) --extra $$extra || echo "The $$extra extra cannot be installed here, so its tests will be skipped."; \
	done
	touch $@

$(EXTENSION): $(VENV)/.demo-installed $(CRATE_SOURCES)
	. $(BIN)/activate && maturin develop --release --uv
	touch $@

# OpenFHE's wheel for Python 3.10 is the one that runs on the most systems.
$(OPENFHE_BIN)/uv:
	python=$$(.ci/find-python 3.10 "$(CURDIR)/$(OPENFHE_VENV)-python") && "$$python" -m venv $(OPENFHE_VENV)
	$(OPENFHE_BIN)/python -m pip install --quiet uv

$(OPENFHE_VENV)/.dependencies-installed: pyproject.toml | $(OPENFHE_BIN)/uv
	$(OPENFHE_BIN)/uv pip install --python $(OPENFHE_BIN)/python --requirements pyproject.toml \
		--extra openfhe --extra server --extra transformers hypothesis pytest pytest-xdist
	touch $@
