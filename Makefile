PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo docs test test-gpu

demo: .venv/installed
	$(BIN)/cnaps demo --out runs/demo --overwrite

docs: .venv/installed-dev
	$(BIN)/mkdocs build

test: docs
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy
	scripts/install_chromium.sh $(BIN)/python
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

test-gpu: .venv/installed-dev
	CNAPS_TEST_DEVICE=auto PYTORCH_ENABLE_MPS_FALLBACK=1 $(BIN)/pytest tests/devices

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/installed-dev: pyproject.toml scripts/install_learn2learn.sh | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	scripts/install_learn2learn.sh $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-deps easyfsl==1.5.0
	touch $@ .venv/installed
