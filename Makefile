PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses=auto --maxprocesses=8
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: demo test test-processes test-slow lint gpu docs pins

demo: $(VENV)/.base
	$(BIN)/seqloom train demo
	@for phrase in "March 3, 1987" "four hundred and twelve cats" "Friday evening at nine forty-five"; do \
		translation=$$(echo "$$phrase" | $(BIN)/seqloom translate runs/demo) || exit; \
		echo "$$phrase -> $$translation"; \
	done

test: $(VENV)/.dev
	$(PYTEST) --dist=loadfile -m 'not processes and not slow'

test-processes: $(VENV)/.dev
	$(PYTEST) --dist=loadfile -m 'processes and not slow'

test-slow: $(VENV)/.dev
	$(BIN)/pytest -m slow

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

gpu: $(VENV)/.dev
	$(BIN)/python benchmarks/gpu.py $(if $(DATA),--data "$(DATA)")

docs: $(VENV)/.base
	$(BIN)/python -m seqloom.config.reference > docs/settings.md

# Rewrites constraints.txt with the latest releases. torch's build (+cpu) and its CUDA libraries are left to torch.
pins:
	$(PYTHON) -m venv --clear $(VENV)
	$(BIN)/python -m pip install --quiet --editable '.[all,dev]'
	$(BIN)/python -m pip freeze --exclude-editable | sed 's/+.*//' | grep -vE '^(nvidia|cuda)-' > constraints.txt

$(VENV)/.base: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	@echo "Installing into $(VENV), which takes a few minutes the first time"
	$(INSTALL) --editable '.[export]'
	@touch $@

$(VENV)/.dev: $(VENV)/.base
	$(INSTALL) --editable '.[all,dev]'
	@touch $@
