# BUILD_NOTES.md says why the install looks like this.
VENV := .venv
BIN := $(VENV)/bin
SUPPORTED := import platform, sys; sys.exit(not ((3, 10) <= sys.version_info[:2] <= (3, 11) and (sys.platform, platform.machine()) == ("linux", "x86_64")))
PYTHON ?= $(shell for python in python3 python3.11 python3.10 $(BIN)/python; do \
	$$python -c '$(SUPPORTED)' 2>/dev/null && echo $$python && exit; done; echo python3)
PYTEST := $(BIN)/python -m pytest -q -n 2 --dist loadfile --no-loadscope-reorder

.PHONY: run test test-slow lint install wheel supported

run: install
	$(BIN)/python -m experiments.emnist --output_dir=runs/digits

test: install
	$(PYTEST) -m "not slow"

test-slow: install
	$(PYTEST) -m slow

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy tff_fl experiments

install: $(VENV)/installed

wheel: install
	rm -rf build dist
	$(BIN)/pip wheel --quiet --no-deps --no-build-isolation --wheel-dir dist .

$(VENV)/installed: requirements.lock setup.py | supported
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --no-deps -r requirements.lock
	$(BIN)/pip install --quiet --no-deps --no-build-isolation --editable .
	touch $@

supported:
	@$(PYTHON) -c '$(SUPPORTED)' 2>/dev/null && test "$$(uname -sm)" = "Linux x86_64" || { \
		echo "tff_fl needs Python 3.10 or 3.11 on Linux x86-64, as TensorFlow Federated does."; \
		echo "Found $$($(PYTHON) --version 2>&1) on $$(uname -sm). Name another: make PYTHON=python3.11"; \
		exit 1; } >&2
