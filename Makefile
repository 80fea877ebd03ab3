# The interpreter that .python-version names, if it runs here.
PINNED_PYTHON := python$(shell cat .python-version)
PYTHON ?= $(shell $(PINNED_PYTHON) -c '' 2>/dev/null && echo $(PINNED_PYTHON) || echo python3)
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt

DOCUMENTED := optim rules returns nn data linear envs theory metrics offline algorithms lightning \
	lightning.population lightning.settings

.PHONY: demo test api notebooks bench bench-gpu faults experiments figures

demo: .venv/.installed
	$(BIN)/tdtorch run quickstart --out runs/quickstart

test: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo
	$(BIN)/pytest -q -n 2

api: .venv/.installed-dev
	$(BIN)/pdoc --docformat google --output-directory build/api $(addprefix tdtorch.,$(DOCUMENTED))

notebooks: .venv/.installed
	$(INSTALL) -e '.[notebooks]'
	PATH="$(abspath $(BIN)):$$PATH" jupyter execute --inplace notebooks/*.ipynb

bench: .venv/.installed
	$(INSTALL) -e '.[bench]'
	cd experiments/benchmarks && for script in $$(ls *.py | grep -v gpu.py); do \
		../../$(BIN)/python $$script > $${script%.py}.csv || exit 1; done

bench-gpu: .venv/.installed
	$(BIN)/python experiments/benchmarks/gpu.py > experiments/benchmarks/gpu.csv

faults: .venv/.installed-dev
	$(BIN)/python experiments/reliability/fault_injection.py > experiments/reliability/fault_injection.csv
	$(BIN)/python experiments/reliability/agent_mutations.py > experiments/reliability/agent_mutations.csv

experiments: .venv/.installed
	$(BIN)/python experiments/studies/run.py

figures: .venv/.installed
	$(BIN)/python experiments/studies/run.py --figures

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing tdtorch into .venv; the first time takes a few minutes."
	$(INSTALL) -e .
	touch $@

.venv/.installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing tdtorch and its test tools into .venv; the first time takes a few minutes."
	$(INSTALL) -e '.[dev]'
	touch $@ .venv/.installed
