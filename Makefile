PYTHON ?= python3
BIN := .venv/bin
# Each pytest worker has a core. With a pool of threads in each, PyTorch spends its time waiting.
ONE_THREAD := OMP_NUM_THREADS=1

.PHONY: demo test test-lowest install-check runtime-check node-check bench

demo: .venv/.core
	$(BIN)/bittrue demo

test: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(ONE_THREAD) $(BIN)/pytest --numprocesses=auto --maxprocesses=4

test-lowest: .venv/lowest/.dev
	$(ONE_THREAD) .venv/lowest/bin/pytest --numprocesses=auto --maxprocesses=4 $(ARGS)

install-check:
	PYTHON=$(PYTHON) scripts/check_install.sh $(or $(FROM),lowest)

runtime-check: .venv/.dev
	$(BIN)/python scripts/check_runtimes.py $(ARGS)

node-check: .venv/.dev
	npm install --silent --ignore-scripts --prefix .venv/js @huggingface/transformers
	$(BIN)/pytest tests/hub/test_export.py -k transformers_js

bench: .venv/bench/.bench
	.venv/bench/bin/python -m benchmarks $(ARGS)

# Apart from the tests: the peers hold some dependencies below the versions that users get.
.venv/bench/.bench: pyproject.toml
	$(PYTHON) -m venv .venv/bench
	.venv/bench/bin/pip install --quiet --editable '.[bench]'
	touch $@

.venv/lowest/.dev: pyproject.toml
	$(PYTHON) -m venv --clear .venv/lowest
	$(PYTHON) scripts/requirements.py --lowest > .venv/lowest/pins.txt
	.venv/lowest/bin/pip install --quiet --constraint .venv/lowest/pins.txt --editable '.[test]'
	touch $@

.venv/.core: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/.dev: .venv/.core
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@
