# BUILD_NOTES.md says why the install looks like this.
VENV := .venv
BIN := $(VENV)/bin
FETCHED := .python/env/bin/python
SUPPORTED := import sys; sys.exit(not (3, 10) <= sys.version_info[:2] <= (3, 11))
PYTHON ?= $(shell for python in $(BIN)/python python3 python3.11 python3.10; do \
	$$python -c '$(SUPPORTED)' 2>/dev/null && echo $$python && exit; done; echo $(FETCHED))
PYTEST := $(BIN)/python -m pytest -q -n 2 --dist loadfile --no-loadscope-reorder
# uv is several times faster, but it does not read pip's settings, which may name the only index.
# Without bytecode, importing TFF takes twice as long wherever Python may not write its own.
install_with = $(BIN)/uv pip install --compile-bytecode --python $(BIN)/python $(1) \
	|| $(BIN)/pip install $(1)

.PHONY: run test test-slow lint docs install kernel wheel supported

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

docs: install
	TF_CPP_MIN_LOG_LEVEL=3 $(BIN)/python -m mkdocs build --strict

install: $(VENV)/installed

# Later IPythons need a newer typing-extensions than TFF allows.
kernel: install
	$(call install_with,--quiet --constraint requirements.lock ipykernel 'ipython<8.22')
	$(BIN)/python -m ipykernel install --user --name tff_fl

wheel: install
	rm -rf build dist
	$(BIN)/pip wheel --quiet --no-deps --no-build-isolation --wheel-dir dist .

$(VENV)/installed: requirements.lock setup.py | supported
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet $$(grep '^uv==' requirements.lock)
	$(call install_with,--no-deps -r requirements.lock)
	$(BIN)/pip install --quiet --no-deps --no-build-isolation --editable .
	touch $@

supported:
	@test "$$(uname -sm)" = "Linux x86_64" || { \
		echo "tff_fl needs Linux on x86-64, as TensorFlow Federated does, and this is $$(uname -sm)."; \
		echo "README.md has a command that runs it in a container."; exit 1; } >&2
	@test "$(PYTHON)" != $(FETCHED) || test -x $(FETCHED) || sh fetch_python.sh
	@$(PYTHON) -c '$(SUPPORTED)' || { \
		echo "tff_fl needs Python 3.10 or 3.11, and $(PYTHON) is $$($(PYTHON) --version 2>&1)."; \
		echo "Leave out PYTHON=, and make fetches one."; exit 1; } >&2
