# Every target creates .venv on first use. Ray and POT have no build for a Python later than .python-version's.
PYTHON ?= python$(shell cat .python-version)
BUDGET ?= standard
OUT ?= runs
PORT ?= 5000
# Further overrides for a study, as in ARGS='grid.seed=[0,1] trial.device=cpu', or options for bench.
ARGS ?=

BIN := .venv/bin
READY := .venv/.installed
STUDIES := $(filter-out benchmark,$(basename $(notdir $(wildcard sweeps/snapsde_sweeps/studies/*.yaml))))

.PHONY: help install test test-quick test-all test-latest test-cells lint docs reproduce-appendix-c reproduce ui bench faults test-moscot evidence gpu-check

help:
	@echo "make install               create .venv, with the snapsde command in .venv/bin"
	@echo "make reproduce-appendix-c  run Appendix C (BUDGET=quick|standard|paper, OUT=runs)"
	@echo "make reproduce             run every study that needs no data"
	@echo "make ui                    open the MLflow UI on the runs (PORT=5000)"
	@echo "make test                  run the linters and the tests"
	@echo "make test-quick            run those tests alone"
	@echo "make docs                  build the manual in site/"
	@echo "make test-all              run the long studies among the tests too"
	@echo "make test-latest           run the tests on the newest libraries that pyproject.toml allows"
	@echo "make test-cells            test the export to scanpy and CellRank"
	@echo "make test-moscot           test the estimator that calls moscot"
	@echo "make faults                kill parts of a sweep of 300 trials, and check every result"
	@echo "make bench                 time every feature, and the kernel beside plain PyTorch and torchsde with POT"
	@echo "make evidence              measure coverage, the networks, the default fit, pairings, each heuristic and a sweep's overhead"
	@echo "make gpu-check             check CUDA against the CPU, and time it"

.venv/pyvenv.cfg: .python-version
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 14))' || { echo "snapsde needs Python 3.14. Name one with PYTHON=." >&2; exit 1; }
	$(PYTHON) -m venv --clear .venv

$(READY): .venv/pyvenv.cfg pyproject.toml constraints.txt
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt --editable '.[dev]'
	@touch $@

install: $(READY)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(READY)
	$(BIN)/mkdocs build --strict

# The tests of Ray and MLflow mostly wait, so two cores keep three workers busy.
PYTEST := -m pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder

# mypy would leave a core idle.
test: $(READY)
	@$(MAKE) --no-print-directory --jobs=2 lint test-quick

test-quick: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/python $(PYTEST) -m 'not slow'

test-all: lint
	OMP_NUM_THREADS=1 $(BIN)/python $(PYTEST)

# Its environment is made afresh. ARGS go to pytest.
test-latest:
	$(PYTHON) -m venv --clear .venv-latest
	.venv-latest/bin/python -m pip install --quiet --disable-pip-version-check --editable '.[dev]'
	OMP_NUM_THREADS=1 .venv-latest/bin/python $(PYTEST) $(ARGS)

# CellRank needs other versions than constraints.txt has.
test-cells:
	$(PYTHON) -m venv .venv-cells
	.venv-cells/bin/python -m pip install --quiet --disable-pip-version-check $$(grep '^torch==' constraints.txt) pytest hypothesis --editable '.[cells]'
	.venv-cells/bin/python -c 'import cellrank'
	.venv-cells/bin/python -m pytest tests/test_fates.py

test-moscot:
	$(PYTHON) -m venv .venv-moscot
	.venv-moscot/bin/python -m pip install --quiet --disable-pip-version-check $$(grep '^torch==' constraints.txt) pytest hypothesis --editable '.[moscot]'
	.venv-moscot/bin/python -c 'import moscot'
	.venv-moscot/bin/python -m pytest tests/test_trial_is_fit.py -k moscot

reproduce-appendix-c: $(READY)
	$(BIN)/snapsde sweep appendix-c budget=$(BUDGET) 'out=$(OUT)' $(ARGS)

# A study that fails stops no other. An interrupt does.
reproduce: $(READY)
	@failed=0; for study in $(STUDIES); do \
		$(BIN)/snapsde sweep $$study budget=$(BUDGET) 'out=$(OUT)' $(ARGS) || { [ $$? = 130 ] && exit 130; failed=1; }; \
	done; exit $$failed

ui: $(READY)
	$(BIN)/snapsde ui --out '$(OUT)' --port $(PORT)

bench: $(READY)
	$(BIN)/python benchmarks/speed.py $(ARGS)

faults: $(READY)
	$(BIN)/python benchmarks/faults.py $(ARGS)

evidence: $(READY)
	$(BIN)/python benchmarks/intervals.py
	$(BIN)/python benchmarks/choices.py
	$(BIN)/python benchmarks/fates.py speed
	$(BIN)/python benchmarks/networks.py
	$(BIN)/python benchmarks/defaults.py
	$(BIN)/python benchmarks/pairings.py
	$(BIN)/python benchmarks/ablation.py
	$(BIN)/python benchmarks/platform_cost.py

# This installs nothing, because a GPU host has its own PyTorch. It uses .venv if there is one.
gpu-check:
	PYTHONPATH=core $(or $(wildcard $(BIN)/python),$(PYTHON)) benchmarks/gpu_check.py
